package npi

import (
	"slices"
	"testing"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/hostmem"
	"github.com/npid-project/npid/nvme"
)

const listBase = 0x10000

func must(err error) {
	if err != nil {
		panic(err)
	}
}

// walkIn walks a command whose lists lie in memory, at listBase.
func walkIn(memory []byte, command nvme.Command, bytes int) ([]accel.Extent, nvme.Status) {
	t := &hostmem.Table{}
	if len(memory) > 0 {
		size := (len(memory) + page - 1) / page * page
		fd, err := handover.NewFile(memory, size)
		must(err)
		defer unix.Close(fd)
		r, err := new(hostmem.Files).Open(hostmem.Mapping{Address: listBase, Size: uint64(size), FD: fd, Readable: true}, 1)
		must(err)
		defer r.Close()
		must(t.Insert(r))
	}
	w := walker{table: t, left: bytes}
	status := w.walk(&command, false)
	return w.extents, status
}

// dwords lists the address of each dword, so that it does not matter how extents are merged.
func dwords(extents []accel.Extent) (addresses []uint64) {
	for _, e := range extents {
		for offset := 0; offset < e.Length; offset += 4 {
			addresses = append(addresses, e.Address+uint64(offset))
		}
	}
	return addresses
}

func TestPRPWalkFindsWhatADriverLaidOut(t *testing.T) {
	equal(t, "the longest transfer", maxTransferPages*page, bdev.MaxTransferBytes)
	rapid.Check(t, func(t *rapid.T) {
		bytes := 4 * rapid.IntRange(1, bdev.MaxTransferBytes/4).Draw(t, "dwords")
		offset := 4 * rapid.IntRange(0, page/4-1).Draw(t, "offset")
		var want []accel.Extent
		for left := bytes; left > 0; offset = 0 {
			e := accel.Extent{Address: uint64(rapid.IntRange(0, 5).Draw(t, "page")*page + offset), Length: min(left, page-offset)}
			want, left = append(want, e), left-e.Length
		}

		memory := make([]byte, 3*page)
		command := nvme.Command{PRP1: want[0].Address}
		if len(want) == 2 {
			command.PRP2 = want[1].Address
		} else {
			at := page - prpBytes*rapid.IntRange(1, 34).Draw(t, "slots")
			command.PRP2 = listBase + uint64(at)
			for i, e := range want[1:] {
				if at == page-prpBytes && i+2 < len(want) {
					le.PutUint64(memory[at:], listBase+2*page)
					at = 2 * page
				}
				le.PutUint64(memory[at:], e.Address)
				at += prpBytes
			}
		}
		got, status := walkIn(memory, command, bytes)
		if status != nvme.Success || !slices.Equal(dwords(got), dwords(want)) {
			t.Fatalf("got %v and %x, want %x", status, got, want)
		}
	})
}

func sglOf(descriptors ...nvme.SGLDescriptor) (nvme.Command, []byte) {
	var command nvme.Command
	command.SetSGL(descriptors[0])
	return command, nvme.Marshal(descriptors[1:])
}

func dataBlock(address uint64, length uint32) nvme.SGLDescriptor {
	return nvme.SGLDescriptor{Address: address, Length: length}
}

// segment points at count descriptors of the list, from index first.
func segment(kind uint8, first uint64, count uint32) nvme.SGLDescriptor {
	return nvme.SGLDescriptor{Type: kind, Address: listBase + first*nvme.SGLDescriptorBytes, Length: count * nvme.SGLDescriptorBytes}
}

var sglCases = map[string]struct {
	list []nvme.SGLDescriptor
	want nvme.Status
}{
	"one block": {[]nvme.SGLDescriptor{dataBlock(1, 512)}, nvme.Success},
	"a chain": {[]nvme.SGLDescriptor{
		segment(nvme.SGLSegment, 0, 2), dataBlock(1, 11), segment(nvme.SGLLastSegment, 2, 2), dataBlock(9, 0), dataBlock(100, 501),
	}, nvme.Success},
	"too short":             {[]nvme.SGLDescriptor{dataBlock(0, 511)}, nvme.InvalidSGLLength},
	"too long":              {[]nvme.SGLDescriptor{dataBlock(0, 1<<32-1)}, nvme.InvalidSGLLength},
	"wrapping":              {[]nvme.SGLDescriptor{dataBlock(1<<64-8, 512)}, nvme.InvalidSGLLength},
	"a bit bucket":          {[]nvme.SGLDescriptor{{Type: 0x10, Length: 512}}, nvme.InvalidSGLType},
	"an empty segment":      {[]nvme.SGLDescriptor{segment(nvme.SGLSegment, 0, 0)}, nvme.InvalidSGLSegment},
	"an unmapped segment":   {[]nvme.SGLDescriptor{segment(nvme.SGLSegment, 9, 1)}, nvme.DataTransferError},
	"a loop":                {[]nvme.SGLDescriptor{segment(nvme.SGLSegment, 0, 1), segment(nvme.SGLSegment, 0, 1)}, nvme.InvalidSGLCount},
	"a link in the middle":  {[]nvme.SGLDescriptor{segment(nvme.SGLSegment, 0, 2), segment(nvme.SGLSegment, 1, 1), dataBlock(0, 512)}, nvme.InvalidSGLCount},
	"a link after the last": {[]nvme.SGLDescriptor{segment(nvme.SGLLastSegment, 0, 1), segment(nvme.SGLSegment, 1, 1), dataBlock(0, 512)}, nvme.InvalidSGLSegment},
	"too many pieces": {
		append([]nvme.SGLDescriptor{segment(nvme.SGLLastSegment, 0, 512)}, slices.Repeat([]nvme.SGLDescriptor{dataBlock(8, 1)}, 512)...),
		nvme.InvalidSGLCount,
	},
}

func TestSGLWalk(t *testing.T) {
	for name, c := range sglCases {
		command, memory := sglOf(c.list...)
		if _, status := walkIn(memory, command, 512); status != c.want {
			t.Errorf("%s: got %v, want %v", name, status, c.want)
		}
	}
}

func FuzzWalk(f *testing.F) {
	for _, c := range sglCases {
		command, memory := sglOf(c.list...)
		f.Add(command.Flags, command.PRP1, command.PRP2, uint32(511), memory[:min(len(memory), 256)])
	}
	f.Add(uint8(0), uint64(4), uint64(listBase+page-8), uint32(3*page), le.AppendUint64(nil, listBase))
	f.Fuzz(func(t *testing.T, flags uint8, prp1, prp2 uint64, length uint32, list []byte) {
		memory := make([]byte, 2*page)
		for at := 0; at < len(memory) && len(list) > 0; {
			at += copy(memory[at:], list)
		}
		bytes := int(length%bdev.MaxTransferBytes) + 1
		extents, status := walkIn(memory, nvme.Command{Flags: flags, PRP1: prp1, PRP2: prp2}, bytes)
		if len(extents) > maxExtents {
			t.Fatalf("%d extents", len(extents))
		}
		if status != nvme.Success {
			return
		}
		for _, e := range extents {
			if e.Length <= 0 || e.Address+uint64(e.Length)-1 < e.Address {
				t.Fatalf("extent %x is empty or wraps", e)
			}
			bytes -= e.Length
		}
		equal(t, "the number of bytes left over", bytes, 0)
	})
}
