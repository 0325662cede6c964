package npi

import (
	"bytes"
	"context"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/npi/internal/crash"
	"github.com/npid-project/npid/npi/internal/npitest"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvmf"
)

// releasedHost is the host of testdata/format1.gz, which release ebb7979 wrote at the end of newReleasedHost.
// The steps must stay as they are, so that the host's memory matches that block.
type releasedHost struct {
	*rig
	home, other            *hostSQ
	event, readID, writeID uint16
	readData               []byte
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
	h.device.Stall()
	h.readID, h.readData = h.home.submit(blockIO(nvme.OpRead, 1, extraBase)), extra.bytes
	h.writeID = h.other.submit(blockIO(nvme.OpWrite, 2, address))
	h.settle()
	return h
}

// leaveReleasedBlock kills the daemon, and puts the release's block in the place of its own.
func (h *releasedHost) leaveReleasedBlock(t *testing.T) {
	h.kill()
	h.store = npitest.Leave(t, h.store, "f.state", npitest.ReleasedBlock(t))
	h.device.Release()
}

// carriesOn checks all that the block held.
func (h *releasedHost) carriesOn(t *testing.T) {
	t.Helper()
	equal(t, "CSTS", h.read(nvme.RegCSTS), nvme.CSTSReady)
	equal(t, "the command register", uint16(h.readConfig(configCommand)), commandMemory|commandBusMaster)
	h.home.cq.expect(h.readID, nvme.Success)
	h.other.cq.expect(h.writeID, nvme.Success)
	equal(t, "the data read", h.readData[0], 7)
	equal(t, "the data written", h.device.Bytes()[2*npitest.BlockBytes], 7)
	equal(t, "a new command", h.other.status(flush), nvme.Success)

	status := h.f.status()
	equal(t, "the doorbells", status.Doorbells, "shadow")
	equal(t, "the number of mappings", status.Mappings, 3)
	equal(t, "the last mapping's serial number", *h.f.block.lastSerial, 3)
	equal(t, "whether the link's state is there", bytes.HasSuffix(h.f.LinkState(), []byte(releasedLinkState)), true)
	feature := h.mustAdmin(nvme.Command{Opcode: nvme.AdminGetFeatures, CDW10: uint32(nvme.FeatureInterruptCoalescing)})
	equal(t, "the feature", feature.Result, releasedCoalescing)

	address, data := h.alloc(page)
	getLog := nvme.GetLogPage(nvme.LogError, nvme.AllNamespaces, 0, 64)
	getLog.PRP1 = address
	h.mustAdmin(getLog)
	var entry nvme.ErrorEntry
	check(t, nvme.Unmarshal(data[:64], &entry))
	equal(t, "the error's count and block", [2]uint64{entry.Count, entry.LBA}, [2]uint64{1, 1 << 40})
	h.write(nvme.RegDoorbells+4*100, 0)
	h.admin.cq.expect(h.event, nvme.Success)
}

func TestBlockOfFormat1IsConverted(t *testing.T) {
	h := newReleasedHost(t)
	h.leaveReleasedBlock(t)
	h.start()
	equal(t, "the number replayed", h.f.status().Replayed, 2)
	h.restart()
	equal(t, "whether the block was converted again", h.f.block.file.IsNew, false)
	h.carriesOn(t)
}

func TestCrashDuringConversion(t *testing.T) {
	for _, fromRollbackCopy := range []bool{false, true} {
		for _, dieAt := range []int{1, 2} { // before and after the block is stored
			h := newReleasedHost(t)
			if fromRollbackCopy {
				h.suspendAtOnce()
			} else {
				h.leaveReleasedBlock(t)
			}
			h.dieWhileOpening(dieAt)
			h.start()
			h.carriesOn(t)
		}
	}
}

// dieWhileOpening runs a daemon that changes nothing in the store after its nth crash point.
func (r *rig) dieWhileOpening(n int) {
	var next *handover.Memory
	crash.SetHook(func() {
		if n--; n == 0 {
			next, _ = r.store.Successor()
		}
	})
	defer crash.SetHook(nil)
	r.open()
	equal(r, "whether it died", next != nil, true)
	r.kill()
	r.store = next
}

func (h *releasedHost) suspendAtOnce() {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	equal(h, "whether commands were left", h.suspend(ctx) != nil, true)
	h.device.Release()
}

// storedBlock returns the block's bytes, and leaves the store as it was.
func (r *rig) storedBlock() []byte {
	fd, _ := r.store.Take("f.state")
	defer unix.Close(fd)
	block := make([]byte, 2*format1Bytes)
	n, err := unix.Pread(fd, block, 0)
	check(r, err)
	r.store, err = r.store.Successor()
	check(r, err)
	return block[:n]
}

func TestRollbackCopyIsWhatTheReleaseWrote(t *testing.T) {
	h := newReleasedHost(t)
	h.leaveReleasedBlock(t)
	h.open()
	h.await(func() { _ = h.f.Suspend(context.Background()) }) // It was never attached, so its commands are left.
	h.succeed()
	equal(t, "whether the bytes are the same", bytes.Equal(h.storedBlock(), npitest.ReleasedBlock(t)), true)
	h.start()
	h.carriesOn(t)
}

func TestOriginalIsUsedOnlyIfTheRollbackCopyIsUnchanged(t *testing.T) {
	const resetsOffset = 0x68
	for _, changed := range []bool{false, true} {
		h := newReleasedHost(t)
		stored := h.store.Len()
		h.suspendAtOnce()
		if changed { // as by the release, if it died before it could drop the original
			block := h.storedBlock()
			block[resetsOffset] = 9
			h.store = npitest.Leave(t, h.store, "f.state", block)
		}
		h.start()
		equal(t, "whether the copy was converted", h.f.block.file.IsNew, changed)
		equal(t, "whether its change is there", h.f.status().Resets == 9, changed)
		equal(t, "the number of stored descriptors", h.store.Len(), stored)
		h.carriesOn(t)
	}
}

func TestRollbackCopyHoldsAQueueThatWasOnceDeep(t *testing.T) {
	r := newRig(t)
	sq := r.createPair(1, MaxQueueEntries)
	r.device.Stall()
	for range 600 {
		sq.submit(flush)
	}
	r.settle()
	r.device.Release()
	r.settle()
	equal(t, "the number of completions", sq.cq.collect(), 600)
	r.device.Stall()
	cid := sq.submit(flush)
	r.settle()
	(&releasedHost{rig: r}).suspendAtOnce()
	for _, name := range r.store.Names("f.state.") { // The release has only the copy.
		r.store.Remove(name)
	}
	r.start()
	equal(t, "the slots in use", r.f.block.cqs[1].slotsUsed, 1)
	sq.cq.expect(cid, nvme.Success)
}

// fullStore cannot replace a descriptor, since that takes room for one more.
type fullStore struct {
	*handover.Memory
	limit int
}

func (s fullStore) Put(name string, fd int) error {
	if s.Len() >= s.limit {
		return unix.ENOSPC
	}
	return s.Memory.Put(name, fd)
}

func TestConversionInAFullStore(t *testing.T) {
	h := newReleasedHost(t)
	h.leaveReleasedBlock(t)
	h.storeLimit = h.store.Len()
	h.start()
	h.restart()
	h.carriesOn(t)
}

// A later release may have more mappings, more slots, longer records and sections of its own.
func TestBlockOfALaterReleaseIsAdopted(t *testing.T) {
	h := newReleasedHost(t)
	old := h.f.block.file
	later := append(layout(nil), handover.Section{Tag: "later", Version: 1, Optional: true, RecordBytes: 8, Records: 1})
	for i := range later {
		switch s := &later[i]; s.Tag {
		case "mappings":
			s.Records = 2 * MaxRanges
		case "slots", "controller":
			s.RecordBytes *= 4
		}
	}
	file, err := handover.OpenBlock(blockMagic, later, old.FD, old.Sections)
	check(t, err)
	defer file.Close()
	check(t, h.store.Put("f.state", file.FD))
	h.kill()
	h.device.Release()
	h.start()
	equal(t, "the room for mappings and commands", [2]int{len(h.f.block.mappings), len(h.f.block.slots[1])}, [2]int{2 * MaxRanges, 4 * maxInFlight})
	h.carriesOn(t)
}

func TestSavedLayout(t *testing.T) {
	pins := map[string]func(*testing.T, string, uint32){
		"device":         npitest.PinLayout[deviceRecord],
		"registers":      npitest.PinLayout[registers],
		"config":         npitest.PinLayout[configBytes],
		"mapping-serial": npitest.PinLayout[uint64],
		"link":           npitest.PinLayout[[LinkStateBytes]byte],
		"mappings":       npitest.PinLayout[mappingRecord],
		"doorbells":      npitest.PinLayout[paddedDoorbell],
		"sqs":            npitest.PinLayout[sqRecord],
		"cqs":            npitest.PinLayout[cqRecord],
		"slots":          npitest.PinLayout[slot],
		"controller":     npitest.PinLayout[nvmf.ControllerState],
	}
	for _, s := range layout(nil) {
		if pins[s.Tag] == nil {
			t.Fatalf("section %q has no pinned layout", s.Tag)
		}
		pins[s.Tag](t, s.Tag, s.Version)
	}
}
