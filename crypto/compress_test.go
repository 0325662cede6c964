package crypto_test

import (
	"bytes"
	"testing"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/crypto"
	"github.com/npid-project/npid/internal/pollertest"
	"github.com/npid-project/npid/nvme"
)

func TestCompressedBlocksCompareAndAreZeroed(t *testing.T) {
	p, key := pollertest.Start(t, 1)[0], mustKey(t, counting(0, 32), counting(32, 32))
	for _, layout := range layouts {
		below := &window{blockBytes: 4096, stored: make([]byte, 2*4096)}
		device, err := crypto.NewCompressingDevice(below, key, layout)
		if err != nil {
			t.Fatal(err)
		}
		disk := bdev.NewDisk(device, bdev.DiskOptions{})
		want := func(op bdev.Operation, data []byte, want nvme.Status) {
			t.Helper()
			done := make(chan nvme.Status, 1)
			io := &bdev.IO{Op: op, LBA: 5, Blocks: 2, Done: func(s nvme.Status) { done <- s }}
			p.Post(func() {
				io.Data().Begin(p.Accel(), len(data))
				io.Data().AppendCopy(&accel.Region{Bytes: data})
				disk.Channel(p).Submit(io)
			})
			if got := (<-done).Code(); got != want {
				t.Errorf("%v in %v gave %v, want %v", op, layout, got, want)
			}
		}
		data, zeroes := counting(1, 2*4096), make([]byte, 2*4096)
		want(bdev.OperationCompare, zeroes, nvme.Success)
		want(bdev.OperationWrite, data, nvme.Success)
		want(bdev.OperationCompare, data, nvme.Success)
		want(bdev.OperationCompare, zeroes, nvme.CompareFailure)
		want(bdev.OperationWriteZeroes, nil, nvme.Success)
		want(bdev.OperationCompare, zeroes, nvme.Success)
		if bytes.Equal(below.stored[:208], zeroes[:208]) || !bytes.Equal(below.stored[208:4096], zeroes[208:4096]) {
			t.Errorf("in %v, zeroes are not stored as the smallest compressed block", layout)
		}
		below.stored[40]++
		want(bdev.OperationRead, data, nvme.UnrecoveredReadError)
		disk.Close()
	}
	if _, err := crypto.NewCompressingDevice(&window{blockBytes: 512}, key, crypto.Plain64); err == nil {
		t.Error("blocks of 512 bytes were accepted")
	}
}
