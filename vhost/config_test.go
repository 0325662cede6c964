package vhost

import (
	"bytes"
	"encoding/binary"
	"testing"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/internal/host/virtio"
)

// linuxConfig is the start of struct virtio_blk_config, from Linux's include/uapi/linux/virtio_blk.h.
type linuxConfig struct {
	Capacity               uint64   // in sectors
	_                      [12]byte // size_max, seg_max and geometry
	BlkSize                uint32
	PhysicalBlockExp       uint8
	AlignmentOffset        uint8
	MinIOSize              uint16   // in blocks
	OptIOSize              uint32   // in blocks
	_                      [12]byte // wce, num_queues, max_discard_sectors and max_discard_seg
	DiscardSectorAlignment uint32
}

func TestBlockSizeAndTopology(t *testing.T) {
	const sectors, features = diskBytes / virtio.SectorBytes, virtio.BlockSize | virtio.Topology
	for name, c := range map[string]struct {
		geometry bdev.Geometry
		want     linuxConfig
	}{
		"no preference": {want: linuxConfig{BlkSize: 512, DiscardSectorAlignment: 1}},
		"small physical blocks": {
			bdev.Geometry{WriteGranularity: 4, OptimalWrite: 256, DeallocateGranularity: 16},
			linuxConfig{BlkSize: 512, PhysicalBlockExp: 2, MinIOSize: 4, OptIOSize: 256, DiscardSectorAlignment: 16},
		},
		"physical blocks stop at a page": {
			bdev.Geometry{WriteGranularity: 32},
			linuxConfig{BlkSize: 512, PhysicalBlockExp: 3, MinIOSize: 32, DiscardSectorAlignment: 1},
		},
		"large blocks": {
			bdev.Geometry{WriteGranularity: 4, OptimalWrite: 32, DeallocateGranularity: 16},
			linuxConfig{BlkSize: 4096, MinIOSize: 4, OptIOSize: 32, DiscardSectorAlignment: 128},
		},
		"not a power of two": {bdev.Geometry{WriteGranularity: 6}, linuxConfig{BlkSize: 512, MinIOSize: 6, DiscardSectorAlignment: 1}},
		"over 16 bits":       {bdev.Geometry{WriteGranularity: 1<<16 + 8}, linuxConfig{BlkSize: 512, DiscardSectorAlignment: 1}},
	} {
		t.Run(name, func(t *testing.T) {
			r := newDevice(t, int(c.want.BlkSize), Config{})
			r.change(func() { r.storage.geometry = c.geometry })
			if got := r.attach(features|virtio.ReadOnly).conn.Features &^ (virtio.Protocol | virtio.Version1); got != features {
				t.Errorf("the features are %#x, want %#x", got, features)
			}
			var got linuxConfig
			size := binary.Size(got)
			answer, _, err := r.conn.Ask(virtio.GetConfig, virtio.Pack(uint32(0), uint32(size), uint32(0), got))
			must(t, err)
			_, err = binary.Decode(answer[len(answer)-size:], binary.LittleEndian, &got)
			must(t, err)
			if c.want.Capacity = sectors; got != c.want {
				t.Errorf("got %+v, want %+v", got, c.want)
			}
		})
	}
}

// Writes must fail even if the driver has not accepted the feature (virtio, Block Device, Device Operation).
func TestAReadOnlyDisk(t *testing.T) {
	for name, accepted := range map[string]uint64{"accepted": virtio.ReadOnly, "ignored": 0} {
		t.Run(name, func(t *testing.T) {
			r := newDevice(t, 512, Config{})
			stored := bytes.Repeat([]byte("kept"), 1024)
			copy(r.storage.Bytes(), stored)
			r.change(func() { r.storage.readOnly = true })
			if r.attach(usualFeatures | virtio.Discard | virtio.Zeroes | accepted).start(0); r.conn.Features&virtio.ReadOnly != accepted {
				t.Error("the feature is not offered")
			}
			copy(r.memory[0x6000:], virtio.Pack(uint64(0), uint32(8), uint32(0)))
			for kind, data := range map[uint32]virtio.Descriptor{
				typeWrite: readable(dataAt, 4096), typeDiscard: readable(0x6000, 16), typeWriteZeroes: readable(0x6000, 16),
			} {
				if status := r.do(kind, 0, data); status != statusIOError {
					t.Errorf("a request of type %d ended with status %d", kind, status)
				}
			}
			r.succeed(typeFlush, 0)
			if r.succeed(typeRead, 0, writable(dataAt, 4096)); !bytes.HasPrefix(r.memory[dataAt:], stored) {
				t.Error("a read gave other data")
			}
		})
	}
}
