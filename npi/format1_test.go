package npi

import (
	"testing"

	"github.com/npid-project/npid/nvme"
)

// releasedHost is the host of testdata/format1.gz, which release ebb7979 wrote at the end of newReleasedHost.
// The steps must stay as they are, so that the host's memory matches that block.
type releasedHost struct {
	*rig
	home, other        *hostSQ
	event, read, write uint16
	readData           []byte
}

const (
	releasedCoalescing = 0x0102
	releasedLinkState  = "the link's own bytes"
)

func newReleasedHost(t *testing.T) *releasedHost {
	h := &releasedHost{rig: doorbellKinds["shadow"](t)}
	copy(h.f.LinkState()[LinkStateBytes-len(releasedLinkState):], releasedLinkState)
	extra := newFile(t, page)
	check(t, h.mapMemory(extra.at(extraBase)))
	check(t, h.mapMemory(Mapping{Size: page, FD: -1, Readable: true}))
	h.mustAdmin(nvme.Command{Opcode: nvme.AdminSetFeatures, CDW10: uint32(nvme.FeatureInterruptCoalescing), CDW11: releasedCoalescing})
	h.event = h.admin.submit(nvme.Command{Opcode: nvme.AdminAsyncEvent})
	h.home, h.other = h.createPair(1, 8), h.createPair(2, 8)
	address, data := h.alloc(page)
	data[0] = 7
	for range 9 { // past the end of the ring, so that the phase has turned
		equal(t, "a write", h.other.status(blockIO(nvme.OpWrite, 1, address)), nvme.Success)
	}
	equal(t, "a read past the end", h.home.status(blockIO(nvme.OpRead, 1<<40, address)), nvme.LBAOutOfRange)
	h.device.Hold()
	h.read, h.readData = h.home.submit(blockIO(nvme.OpRead, 1, extraBase)), extra.bytes
	h.write = h.other.submit(blockIO(nvme.OpWrite, 2, address))
	h.settle()
	return h
}
