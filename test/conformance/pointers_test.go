package conformance

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"slices"
	"testing"

	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/host/hosttest"
	"github.com/npid-project/npid/nvme"
)

// scattered is the pieces of one transfer. They lie in falling order, with painted gaps between them.
type scattered struct {
	area   host.Buffer
	pieces []host.Buffer
}

// scatter lays out pieces of the given lengths. The first starts offset bytes into a page, and the others stride bytes in.
func (r *rig) scatter(offset, stride int, lengths ...int) scattered {
	room := (slices.Max(lengths)/page + 3) * page
	s := scattered{area: r.alloc(len(lengths) * room)}
	r.Cleanup(func() { r.c.Free(s.area) })
	for i, length := range lengths {
		s.pieces = append(s.pieces, s.area.Slice((len(lengths)-1-i)*room+offset, length))
		offset = stride
	}
	paint(s.area)
	return s
}

// scatterPages cuts size bytes at page boundaries, as PRPs do.
func (r *rig) scatterPages(offset, size int) scattered {
	lengths := []int{min(size, page-offset)}
	for left := size - lengths[0]; left > 0; left -= page {
		lengths = append(lengths, min(left, page))
	}
	return r.scatter(offset, 0, lengths...)
}

func (s scattered) fill(data []byte) {
	for _, piece := range s.pieces {
		data = data[copy(piece.Bytes, data):]
	}
}

// take returns the contents, paints them over, and reports whether the gaps were left alone.
func (s scattered) take() (data []byte, contained bool) {
	for _, piece := range s.pieces {
		data = append(data, piece.Bytes...)
		paint(piece)
	}
	return data, painted(s.area)
}

// setPRPs points command at the pieces. A list starts with room for firstEntries before its page ends.
func (r *rig) setPRPs(command *nvme.Command, s scattered, firstEntries int) {
	command.PRP1 = s.pieces[0].Address
	rest := s.pieces[1:]
	switch len(rest) {
	case 0:
		command.PRP2 = nowhere + 1 // It is reserved, so it must not matter.
	case 1:
		command.PRP2 = rest[0].Address
	default:
		lists := r.alloc(3 * page)
		list := lists.Slice(page-8*firstEntries, 8*firstEntries)
		command.PRP2 = list.Address
		for i, piece := range rest {
			if len(list.Bytes) == 8 && i < len(rest)-1 {
				binary.LittleEndian.PutUint64(list.Bytes, lists.Address+2*page)
				list = lists.Slice(2*page, page)
			}
			binary.LittleEndian.PutUint64(list.Bytes, piece.Address)
			list = list.Slice(8, len(list.Bytes)-8)
		}
	}
}

func (r *rig) list(layout any) host.Buffer {
	wire := nvme.Marshal(layout)
	buffer := r.alloc(len(wire))
	copy(buffer.Bytes, wire)
	return buffer
}

func descriptor(kind uint8, b host.Buffer) nvme.SGLDescriptor {
	return nvme.SGLDescriptor{Type: kind, Address: b.Address, Length: uint32(len(b.Bytes))}
}

// chain returns an SGL of the pieces, with perSegment of them in each segment.
func (r *rig) chain(pieces []host.Buffer, perSegment int) nvme.SGLDescriptor {
	var segment []nvme.SGLDescriptor
	for _, piece := range pieces[:min(perSegment, len(pieces))] {
		segment = append(segment, descriptor(nvme.SGLDataBlock, piece))
	}
	if len(pieces) <= perSegment {
		return descriptor(nvme.SGLLastSegment, r.list(segment))
	}
	return descriptor(nvme.SGLSegment, r.list(append(segment, r.chain(pieces[perSegment:], perSegment))))
}

// roundTrip checks a shape against plain buffers in both directions, so that two like mistakes cannot cancel out.
func (r *rig) roundTrip(what string, s scattered, size int, point func(*nvme.Command)) {
	r.Helper()
	const lba = 24
	data := noise(size)
	command := r.ns.Command(nvme.OpWrite, lba, size/r.ns.BlockBytes)
	point(&command)
	s.fill(data)
	r.run(what, command, host.Buffer{}, nvme.Success)
	if after, _ := s.take(); !bytes.Equal(after, data) {
		r.Errorf("%s: the write changed its buffer", what)
	}
	if !bytes.Equal(r.read(lba, size), data) {
		r.Errorf("%s: wrote the wrong data", what)
	}
	slices.Reverse(data)
	r.write(lba, data)
	command.Opcode = nvme.OpRead
	r.run(what, command, host.Buffer{}, nvme.Success)
	if got, contained := s.take(); !bytes.Equal(got, data) || !contained {
		r.Errorf("%s: read the wrong data, or into the wrong place", what)
	}
}

// withEachBlockSize has blocks of 4096 bytes as well, which straddle pieces whenever these are not whole pages.
func withEachBlockSize(t *testing.T, test func(*rig)) {
	for _, way := range affordable(hosttest.Ways) {
		for _, size := range []int{512, 4096} {
			t.Run(fmt.Sprintf("%s/%d", way.Name, size), func(t *testing.T) {
				test(newRig(t, hosttest.Config{Way: way, BlockBytes: size}))
			})
		}
	}
}

func TestPRPShapes(t *testing.T) {
	withEachBlockSize(t, func(r *rig) {
		for what, c := range map[string]struct{ offset, size, firstEntries int }{
			"one page":                     {0, page, 0},
			"two pages":                    {0, 2 * page, 0},
			"one page's worth in two":      {512, page, 0},
			"one dword in the first page":  {page - 4, page, 0},
			"the shortest list":            {4, 2 * page, 512},
			"a list with an offset":        {0, 5 * page, 100},
			"a list that fills its page":   {0, 5 * page, 4},
			"a list one entry too long":    {0, 6 * page, 4},
			"a list that starts in a link": {0, 3 * page, 1},
			"the most pages":               {2052, 32 * page, 7},
		} {
			s := r.scatterPages(c.offset, c.size)
			r.roundTrip(what, s, c.size, func(command *nvme.Command) { r.setPRPs(command, s, c.firstEntries) })
		}
	})
}

func TestSGLShapes(t *testing.T) {
	withEachBlockSize(t, func(r *rig) {
		if r.c.Identity().SGLS&3 == 0 {
			r.Fatal("SGLs are not advertised")
		}
		whole := r.scatter(12, 0, 32*page)
		r.roundTrip("one data block", whole, 32*page, func(c *nvme.Command) { c.SetSGL(descriptor(nvme.SGLDataBlock, whole.pieces[0])) })
		for what, c := range map[string]struct {
			lengths    []int
			perSegment int
		}{
			"one segment":       {[]int{page, page}, 8},
			"ragged pieces":     {[]int{4, 12, 508, 3 * page, page - 524}, 8},
			"an empty piece":    {[]int{2048, 0, 2048}, 8},
			"chained segments":  {slices.Repeat([]int{1024}, 12), 5},
			"one in each":       {slices.Repeat([]int{page}, 4), 1},
			"a piece each page": {slices.Repeat([]int{page}, 32), 256},
		} {
			s, size := r.scatter(8, 100, c.lengths...), 0
			for _, length := range c.lengths {
				size += length
			}
			r.roundTrip(what, s, size, func(command *nvme.Command) { command.SetSGL(r.chain(s.pieces, c.perSegment)) })
		}
	})
}

func TestAdminDataMayStartMidPage(t *testing.T) {
	everywhere(t, func(r *rig) {
		for what, command := range map[string]nvme.Command{
			"identify": {Opcode: nvme.AdminIdentify, CDW10: uint32(nvme.CNSController)},
			"log":      nvme.GetLogPage(nvme.LogCommandEffects, 0, 0, page),
		} {
			want := make([]byte, page)
			_, err := r.c.Admin(r.ctx, command, want)
			r.must(err)
			s := r.scatterPages(page-24, page)
			r.setPRPs(&command, s, 0)
			r.admin(what, command, nvme.Success)
			if got, contained := s.take(); !bytes.Equal(got, want) || !contained {
				r.Errorf("%s: wrong data, or in the wrong place", what)
			}
		}
	})
}

// A Windows guest lists one page many times, for the parts of a read that it does not want.
func TestAReadMayListAPageTwice(t *testing.T) {
	everywhere(t, func(r *rig) {
		data, wanted, junk := noise(4*page), r.alloc(page), r.alloc(page)
		r.write(0, data)
		command := r.ns.Command(nvme.OpRead, 0, len(data)/blockBytes)
		r.setPRPs(&command, scattered{pieces: []host.Buffer{junk, junk, wanted, junk}}, 512)
		r.run("read", command, host.Buffer{}, nvme.Success)
		if !bytes.Equal(wanted.Bytes, data[2*page:3*page]) {
			r.Error("wrong data")
		}
	})
}

// badPointer is a data pointer for a transfer of four pages, with the statuses that the specification allows for it.
type badPointer struct {
	point   func(*nvme.Command)
	allowed []nvme.Status
}

func (r *rig) badPointers() map[string]badPointer {
	data := r.alloc(5 * page)
	at := data.Address
	prps := func(first, second uint64, allowed ...nvme.Status) badPointer {
		return badPointer{func(c *nvme.Command) { c.PRP1, c.PRP2 = first, second }, allowed}
	}
	sgl := func(kind uint8, address uint64, length uint32, allowed ...nvme.Status) badPointer {
		return badPointer{func(c *nvme.Command) { c.SetSGL(nvme.SGLDescriptor{Type: kind, Address: address, Length: length}) }, allowed}
	}
	good := r.list([]uint64{at, at, at}).Address
	prpLoop := r.alloc(page).Slice(page-8, 8)
	binary.LittleEndian.PutUint64(prpLoop.Bytes, prpLoop.Address)
	sglLoop := r.alloc(nvme.SGLDescriptorBytes)
	copy(sglLoop.Bytes, nvme.Marshal(descriptor(nvme.SGLSegment, sglLoop)))
	lastWithLink := r.list([]nvme.SGLDescriptor{descriptor(nvme.SGLDataBlock, data.Slice(0, page)), descriptor(nvme.SGLSegment, sglLoop)})
	empties := r.alloc(1 << 20)
	const transfer, offset, length = nvme.DataTransferError, nvme.InvalidPRPOffset, nvme.InvalidSGLLength
	const segment, count = nvme.InvalidSGLSegment, nvme.InvalidSGLCount
	return map[string]badPointer{
		"first page nowhere":     prps(nowhere, good, transfer),
		"first page at zero":     prps(0, good, transfer),
		"last page of all":       prps(1<<64-page, good, transfer),
		"first page off a dword": prps(at+2, good, offset),
		"list nowhere":           prps(at, nowhere, transfer),
		"list off a qword":       prps(at, good+4, offset),
		"entry nowhere":          prps(at, r.list([]uint64{at, at, nowhere}).Address, transfer),
		"entry with an offset":   prps(at, r.list([]uint64{at, at + 512, at}).Address, offset),
		"list that loops":        prps(at, prpLoop.Address, offset),

		"block nowhere":         sgl(nvme.SGLDataBlock, nowhere, 4*page, transfer),
		"block that wraps":      sgl(nvme.SGLDataBlock, 1<<64-page, 4*page, transfer, length),
		"block too short":       sgl(nvme.SGLDataBlock, at, 4*page-4, length),
		"unknown type":          sgl(0xe0, at, 4*page, nvme.InvalidSGLType),
		"in-capsule data":       sgl(nvme.SGLInCapsule, 0, 4*page, nvme.InvalidSGLType),
		"segment nowhere":       sgl(nvme.SGLLastSegment, nowhere, 16, transfer),
		"empty segment":         sgl(nvme.SGLLastSegment, at, 0, segment, count, length),
		"ragged segment":        sgl(nvme.SGLLastSegment, at, 17, segment, count, length),
		"segment of 4 GiB":      sgl(nvme.SGLLastSegment, empties.Address, 1<<32-16, segment, count, length),
		"segment that loops":    sgl(nvme.SGLSegment, sglLoop.Address, 16, segment, count),
		"link in the last":      sgl(nvme.SGLLastSegment, lastWithLink.Address, 32, segment, count),
		"reserved pointer type": {func(c *nvme.Command) { c.Flags, c.PRP1, c.PRP2 = nvme.FlagsPSDTMask, at, good }, []nvme.Status{nvme.InvalidField}},
	}
}

func (r *rig) tryBadPointers() {
	for what, bad := range r.badPointers() {
		for _, opcode := range []uint8{nvme.OpRead, nvme.OpWrite, nvme.OpCompare} {
			command := r.ns.Command(opcode, 0, 4*page/blockBytes)
			bad.point(&command)
			completion, err := r.queue().Do(r.ctx, command, host.Buffer{})
			r.must(err)
			if !slices.Contains(bad.allowed, completion.Status().Code()) {
				r.Errorf("%s, opcode %d: got %v, want one of %v", what, opcode, completion.Status(), bad.allowed)
			}
		}
	}
}

func TestBadPointersEarnAStatus(t *testing.T) {
	everywhere(t, func(r *rig) {
		r.tryBadPointers()
		r.admin("identify to nowhere", nvme.Command{Opcode: nvme.AdminIdentify, CDW10: 1, PRP1: nowhere}, nvme.DataTransferError)
		r.works()
	})
}
