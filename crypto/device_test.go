package crypto_test

import (
	"bytes"
	"context"
	"crypto/aes"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"slices"
	"testing"

	oracle "golang.org/x/crypto/xts"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/crypto"
	"github.com/npid-project/npid/internal/pollertest"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

var layouts = []crypto.Layout{crypto.Plain64, crypto.JoinNegLBA, crypto.Incr512FullLBA, crypto.Incr512UpperLBA, crypto.SPDKSoftware}

// counting returns the bytes first, first+1 and so on.
func counting(first byte, size int) []byte {
	b := make([]byte, size)
	for i := range b {
		b[i] = first + byte(i)
	}
	return b
}

// window is a huge device whose every request lands at the start of stored.
type window struct {
	blockBytes int
	stored     []byte
	ops        []bdev.Op
}

func (w *window) Info() bdev.Info {
	return bdev.Info{BlockBytes: w.blockBytes, Blocks: 1<<64 - 1, WriteZeroes: true, Deallocate: true}
}
func (w *window) Open(*poller.Poller) bdev.Channel { return windowChannel{w} }
func (*window) Close(context.Context) error        { return nil }

type windowChannel struct{ *window }

func (windowChannel) Cancel(*bdev.Request) {}
func (windowChannel) Close()               {}

func (c windowChannel) Submit(r *bdev.Request) {
	c.ops = append(c.ops, r.Op)
	switch r.Op {
	case bdev.OpRead:
		r.Data.Reverse()
	case bdev.OpWrite:
	default:
		r.Done(nvme.Success)
		return
	}
	r.Data.Bind(c.stored[:r.Data.Size()])
	r.Data.Finish(func(err error) { r.Done(bdev.StatusOf(err)) })
}

type volume struct {
	*window
	device bdev.Device
	poller *poller.Poller
}

func newVolume(t *testing.T, layout crypto.Layout, blockBytes int) volume {
	t.Helper()
	below := &window{blockBytes: blockBytes, stored: make([]byte, 4*blockBytes)}
	device, err := crypto.NewDevice(below, mustKey(t, counting(0, 32), counting(32, 32)), layout)
	if err != nil {
		t.Fatal(err)
	}
	return volume{below, device, pollertest.Start(t, 1)[0]}
}

func (v volume) do(op bdev.Op, lba uint64, data []byte) nvme.Status {
	done := make(chan nvme.Status, 1)
	v.poller.Post(func() {
		r := &bdev.Request{Op: op, LBA: lba, Blocks: uint32(len(data) / v.blockBytes), Done: func(s nvme.Status) { done <- s }}
		r.Data.Begin(v.poller.Accel(), len(data))
		r.Data.AppendCopy(&accel.Region{Bytes: data})
		v.device.Open(v.poller).Submit(r)
	})
	return <-done
}

func (v volume) must(t *testing.T, op bdev.Op, lba uint64, data []byte) {
	t.Helper()
	if status := v.do(op, lba, data); status != nvme.Success {
		t.Fatalf("operation %d at %#x: %v", op, lba, status)
	}
}

func TestSPDKSoftwareLayoutStoresWhatSPDKStores(t *testing.T) {
	v := newVolume(t, crypto.SPDKSoftware, 4096)
	for lba, want := range map[uint64]string{
		0:           "680b2e5a1c60753f540a70b27a9453d741f913850cf2850d8a9be4948d5babee",
		1:           "29ba4f56ab93990b0cd2ca039c523d16c3b9e7f7a9f842caf4d7b09b8444db30",
		0x100000001: "ea142de031432044b0e6b774584992797ac8e6bd08b7a559edc4fb0b58555548",
	} {
		v.must(t, bdev.OpWrite, lba, counting(0, 4096))
		if sum := sha256.Sum256(v.stored[:4096]); hex.EncodeToString(sum[:]) != want {
			t.Errorf("LBA %#x: stored block has SHA-256 %x, want %s", lba, sum, want)
		}
	}
}

func TestPlain64IsXTSWithTheLBAAsSector(t *testing.T) {
	reference, err := oracle.NewCipher(aes.NewCipher, counting(0, 64))
	if err != nil {
		t.Fatal(err)
	}
	for _, blockBytes := range []int{512, 4096} {
		v := newVolume(t, crypto.Plain64, blockBytes)
		plain, want := counting(7, blockBytes), make([]byte, blockBytes)
		v.must(t, bdev.OpWrite, 0x123456789a, plain)
		reference.Encrypt(want, plain, 0x123456789a)
		if !bytes.Equal(v.stored[:blockBytes], want) {
			t.Errorf("blocks of %d bytes differ from x/crypto/xts", blockBytes)
		}
	}
}

// encryptUnit is XTS with a whole 128-bit tweak, which x/crypto/xts does not take.
func encryptUnit(plain []byte, low, high uint64) (out []byte) {
	data, _ := aes.NewCipher(counting(0, 32))
	tweaks, _ := aes.NewCipher(counting(32, 32))
	le := binary.LittleEndian
	mask := le.AppendUint64(le.AppendUint64(nil, low), high)
	tweaks.Encrypt(mask, mask)
	for block := range slices.Chunk(bytes.Clone(plain), 16) {
		subtle.XORBytes(block, block, mask)
		data.Encrypt(block, block)
		subtle.XORBytes(block, block, mask)
		out = append(out, block...)
		carry := mask[15] >> 7 * 0x87
		for i := range mask {
			mask[i], carry = mask[i]<<1^carry, mask[i]>>7
		}
	}
	return out
}

func encryptBlock(layout crypto.Layout, lba uint64, plain []byte) (out []byte) {
	switch layout {
	case crypto.Plain64:
		return encryptUnit(plain, lba, 0)
	case crypto.JoinNegLBA:
		return encryptUnit(plain, lba, ^lba<<1>>1)
	case crypto.SPDKSoftware:
		return encryptUnit(plain, 0, lba)
	}
	sector := lba * uint64(len(plain)/512)
	for unit := range slices.Chunk(plain, 512) {
		if layout == crypto.Incr512FullLBA {
			out = append(out, encryptUnit(unit, sector, 0)...)
		} else {
			out = append(out, encryptUnit(unit, 0, sector)...)
		}
		sector++
	}
	return out
}

func TestEachLayoutFollowsItsDefinition(t *testing.T) {
	for _, layout := range layouts {
		for _, blockBytes := range []int{512, 4096} {
			t.Run(fmt.Sprint(layout, "/", blockBytes), func(t *testing.T) {
				v := newVolume(t, layout, blockBytes)
				for _, lba := range []uint64{0, 5, 1<<32 - 2, v.device.Info().Blocks - 4} {
					plain := counting(3, 4*blockBytes)
					var want []byte
					for i := range 4 {
						want = append(want, encryptBlock(layout, lba+uint64(i), plain[i*blockBytes:][:blockBytes])...)
					}
					v.must(t, bdev.OpWrite, lba, plain)
					if !bytes.Equal(v.stored, want) {
						t.Errorf("LBA %#x: wrong ciphertext", lba)
					}
					got := make([]byte, len(plain))
					v.must(t, bdev.OpRead, lba, got)
					if !bytes.Equal(got, counting(3, len(plain))) || !bytes.Equal(plain, got) || !bytes.Equal(v.stored, want) {
						t.Errorf("LBA %#x: read back wrong, or a source was changed", lba)
					}
				}
			})
		}
	}
}

func TestUnwrittenBlocksReadAsZeroes(t *testing.T) {
	for _, layout := range layouts {
		v := newVolume(t, layout, 4096)
		want := counting(1, 4*4096)
		v.must(t, bdev.OpWrite, 9, want)
		clear(v.stored[4096:8192])
		clear(want[4096:8192])
		got := counting(9, len(want))
		v.must(t, bdev.OpRead, 9, got)
		if !bytes.Equal(got, want) {
			t.Errorf("%v: a hole between written blocks read back wrong", layout)
		}
	}
}

func TestZeroesReachTheTargetOnlyEncrypted(t *testing.T) {
	v := newVolume(t, crypto.Plain64, 512)
	zeroes := make([]byte, 512)
	if v.device.Info().WriteZeroes {
		t.Error("the device offers Write Zeroes")
	}
	if status := v.do(bdev.OpWriteZeroes, 1, zeroes); status != nvme.InvalidOpcode {
		t.Errorf("Write Zeroes gave %v", status)
	}
	v.must(t, bdev.OpWrite, 1, zeroes)
	if bytes.Equal(v.stored[:512], zeroes) {
		t.Error("written zeroes are stored in the clear")
	}
	v.must(t, bdev.OpFlush, 0, nil)
	v.must(t, bdev.OpDeallocate, 1, zeroes)
	if want := []bdev.Op{bdev.OpWrite, bdev.OpFlush, bdev.OpDeallocate}; !slices.Equal(v.ops, want) {
		t.Errorf("the device below saw %v, want %v", v.ops, want)
	}
}

func TestNewDeviceRefusesWhatItCannotEncrypt(t *testing.T) {
	key := mustKey(t, counting(0, 16), counting(16, 16))
	for _, blockBytes := range []int{0, 256, 520, 8192} {
		if _, err := crypto.NewDevice(&window{blockBytes: blockBytes}, key, crypto.Plain64); err == nil {
			t.Errorf("accepted blocks of %d bytes", blockBytes)
		}
	}
	if _, err := crypto.NewDevice(&window{blockBytes: 512}, key, 5); err == nil {
		t.Error("accepted an unknown layout")
	}
	if _, err := crypto.NewDevice(&window{blockBytes: 512}, nil, crypto.Plain64); err == nil {
		t.Error("accepted no key")
	}
}

func TestLayoutNames(t *testing.T) {
	for _, layout := range layouts {
		text, err := layout.MarshalText()
		var got crypto.Layout
		if err != nil || got.UnmarshalText(text) != nil || got != layout || layout.String() != string(text) {
			t.Errorf("layout %d came back from %q as %d (%v)", uint8(layout), text, uint8(got), err)
		}
	}
	if new(crypto.Layout).UnmarshalText([]byte("essiv")) == nil {
		t.Error("accepted an unknown name")
	}
	if _, err := crypto.Layout(5).MarshalText(); err == nil {
		t.Error("named an unknown layout")
	}
}
