package convert

import (
	"bytes"
	"context"
	"testing"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/crypto/luks"
	"github.com/npid-project/npid/internal/pollertest"
)

func TestLUKSDeviceCompresses(t *testing.T) {
	p, data := pollertest.Start(t, 1)[0], bytes.Repeat([]byte("any text"), 3*512)
	for _, sectorBytes := range []int{512, 4096} {
		below, err := bdev.NewMemory(4096, 8)
		must(t, err)
		device, err := NewLUKSDevice(below, luks.Layout{DataOffset: 4096, SectorBytes: sectorBytes, Compressed: true}, luks.NewKey())
		must(t, err)
		storage, got := Storage{Device: device, Poller: p}, make([]byte, len(data))
		must(t, storage.Write(t.Context(), 0, data))
		must(t, storage.Read(t.Context(), 0, got))
		if padded := bytes.Count(below.Bytes()[4096:][:len(data)], make([]byte, 3000)); padded != 3 || !bytes.Equal(got, data) {
			t.Errorf("with sectors of %d bytes, %d blocks are padded, or the data differs", sectorBytes, padded)
		}
		must(t, device.Close(context.Background()))
	}
}
