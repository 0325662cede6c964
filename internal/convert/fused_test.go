package convert

import (
	"slices"
	"testing"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/crypto"
	"github.com/npid-project/npid/crypto/luks"
)

// described is a device that has only its Info.
type described struct {
	bdev.Device
	info bdev.Info
}

func (d described) Info() bdev.Info { return d.info }

func TestWhichCiphersTakeCompareAndWrite(t *testing.T) {
	first, second := slices.Repeat([]byte{1}, 32), slices.Repeat([]byte{2}, 32)
	below := func(blockBytes int, fused uint32) bdev.Device {
		return described{info: bdev.Info{BlockBytes: blockBytes, Blocks: 64, CompareAndWrite: fused}}
	}
	offered := func(device bdev.Device, err error) uint32 {
		must(t, err)
		return device.Info().CompareAndWrite
	}
	withHeader := func(below bdev.Device, layout luks.Layout) uint32 {
		return offered(NewLUKSDevice(below, layout, slices.Concat(first, second)))
	}
	key, err := crypto.NewKey(first, second)
	must(t, err)
	for name, blocks := range map[string]struct{ got, want uint32 }{
		"a plain cipher":           {offered(crypto.NewDevice(below(512, 8), key, crypto.Plain64)), 8},
		"a compressing cipher":     {offered(crypto.NewCompressingDevice(below(4096, 1), key, crypto.Plain64)), 0},
		"LUKS2":                    {withHeader(below(512, 8), luks.Layout{SectorBytes: 512}), 1},
		"LUKS2 with long sectors":  {withHeader(below(512, 8), luks.Layout{SectorBytes: 4096}), 1},
		"sectors beyond the limit": {withHeader(below(512, 1), luks.Layout{SectorBytes: 4096}), 0},
		"compressed LUKS2":         {withHeader(below(4096, 1), luks.Layout{SectorBytes: 4096, Compressed: true}), 0},
	} {
		if blocks.got != blocks.want {
			t.Errorf("%s takes %d blocks, want %d", name, blocks.got, blocks.want)
		}
	}
}
