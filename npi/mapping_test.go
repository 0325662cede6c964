package npi

import (
	"bytes"
	"errors"
	"math"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/hostmem"
	"github.com/npid-project/npid/internal/faulttest"
	"github.com/npid-project/npid/npi/internal/crash"
	"github.com/npid-project/npid/npi/internal/npitest"
	"github.com/npid-project/npid/nvme"
)

const extraBase = 1 << 32

func TestBadMappingsAreRefused(t *testing.T) {
	r := newRig(t)
	fd := newFile(t, page).fd
	reader, writer, err := os.Pipe()
	check(t, err)
	defer reader.Close()
	defer writer.Close()
	stored := r.store.Len()

	for name, c := range map[string]struct {
		mapping Mapping
		want    unix.Errno
	}{
		"empty":        {Mapping{Address: extraBase, FD: fd}, unix.EINVAL},
		"wrapping":     {Mapping{Address: math.MaxUint64 - page + 1, Size: 2 * page, FD: -1}, unix.EINVAL},
		"unaligned":    {Mapping{Address: extraBase + 2, Size: page, FD: fd}, unix.EINVAL},
		"huge":         {Mapping{Address: extraBase, Size: 1 << 60, FD: fd}, unix.EINVAL},
		"far offset":   {Mapping{Address: extraBase, Size: page, Offset: 1 << 63, FD: fd}, unix.EINVAL},
		"overlapping":  {Mapping{Address: ramBase - page, Size: 2 * page, FD: fd}, unix.EEXIST},
		"another file": {Mapping{Address: ramBase, Size: ramBytes, FD: fd, Readable: true, Writable: true}, unix.EEXIST},
		"a pipe":       {Mapping{Address: extraBase, Size: page, FD: int(reader.Fd())}, unix.EBADF},
	} {
		if err := r.mapMemory(c.mapping); !errors.Is(err, c.want) {
			t.Errorf("%s: got %v, want %v", name, err, c.want)
		}
	}
	check(t, r.mapMemory(r.ram.at(ramBase)))
	equal(t, "the number of stored descriptors", r.store.Len(), stored)
	equal(t, "whether half a page is refused", errors.Is(r.unmap(ramBase, page/2), unix.EINVAL), true)
}

func TestFilesAreLimited(t *testing.T) {
	r := newRig(t)
	for i := range uint64(MaxMappings - 1) {
		check(t, r.mapMemory(newFile(t, page).at(extraBase+i*page)))
	}
	equal(t, "whether one more is refused", errors.Is(r.mapMemory(newFile(t, page).at(0)), unix.ENOSPC), true)
	check(t, r.unmap(extraBase, MaxMappings*page))
	equal(t, "the number of stored descriptors", r.store.Len(), 2)
}

func TestTheMostRangesShareOneDescriptorAndSurviveRestarts(t *testing.T) {
	r := newRig(t)
	sq, f := r.createPair(2, 8), newFile(t, page)
	r.do(func() {
		for i := range uint64(MaxRanges - 1) {
			serial := r.f.nextSerial()
			mapped, err := r.f.files.Open(hostmem.Mapping(f.at(extraBase+i*page)), serial)
			check(t, err)
			check(t, r.f.addRange(mapped, serial))
		}
	})
	r.device.Bytes()[0] = 7
	for _, replace := range []func(){r.restart, func() { check(t, r.suspend(t.Context())); r.start() }} {
		replace()
		equal(t, "the number of stored descriptors", r.store.Len(), 3)
		equal(t, "whether one more is refused", errors.Is(r.mapMemory(f.at(0)), unix.ENOSPC), true)
		equal(t, "whether a hole is refused", errors.Is(r.unmap(ramBase+page, page), unix.ENOSPC), true)
		f.bytes[0] = 0
		equal(t, "a read into the last", sq.status(blockIO(nvme.OpRead, 0, extraBase+(MaxRanges-2)*page)), nvme.Success)
		equal(t, "its data", f.bytes[0], 7)
	}
	check(t, r.unmap(extraBase, MaxRanges*page))
	equal(t, "the number of stored descriptors", r.store.Len(), 2)
}

func TestUnmapCutsAMappingWhereverTheDaemonDies(t *testing.T) {
	for dieAt := range 7 {
		r := newRig(t)
		sq, f := r.createPair(2, 8), newFile(t, 3*page)
		check(t, r.mapMemory(f.at(extraBase)))
		left := dieAt
		crash.SetHook(func() {
			if left--; left == 0 {
				panic(errKilled)
			}
		})
		r.died = func(any) { r.restart() }
		check(t, r.unmap(extraBase+page, page))
		crash.SetHook(nil)
		r.restart()
		r.device.Bytes()[0] = 7
		for i, want := range []nvme.Status{nvme.Success, nvme.DataTransferError, nvme.Success} {
			equal(t, "the status", sq.status(blockIO(nvme.OpRead, 0, extraBase+uint64(i)*page)), want)
			equal(t, "whether the data came", f.bytes[i*page] == 7, want == nvme.Success)
		}
		check(t, r.unmap(extraBase, 3*page))
		equal(t, "the number of stored descriptors", r.store.Len(), 2)
	}
}

func TestRollbackCopyHasADescriptorForEachMapping(t *testing.T) {
	r := newRig(t)
	f := newFile(t, page)
	for i := range uint64(3) {
		check(t, r.mapMemory(f.at(extraBase+i*page)))
	}
	check(t, r.suspend(t.Context()))
	equal(t, "the number of descriptors for memory", len(r.store.Names("f.memory.")), 4)
	r.store.Remove(r.store.Names("f.state.")[0]) // as the release does, so that the copy is all there is
	r.start()
	equal(t, "the number of stored descriptors", r.store.Len(), 3)
	r.restart()
	equal(t, "the number of mappings", r.f.status().Mappings, 4)
}

func TestAccessIsCheckedByDirectionAndSpansMappings(t *testing.T) {
	r := newRig(t)
	sq := r.createPair(2, 8)
	low, high, rom := newFile(t, page), newFile(t, page), newFile(t, page)
	readOnly := rom.at(extraBase + 2*page)
	readOnly.Writable = false
	for _, m := range []Mapping{high.at(extraBase + page), readOnly, low.at(extraBase), {Address: 0, Size: page, FD: -1, Readable: true}} {
		check(t, r.mapMemory(m))
	}

	// Firmware may keep a PRP list in read-only memory.
	address, third := r.alloc(page)
	le.PutUint64(rom.bytes, extraBase+page)
	le.PutUint64(rom.bytes[8:], address)
	disk := r.device.Bytes()[:3*page]
	for i := range disk {
		disk[i] = byte(i * 7 / 5)
	}
	read := nvme.Command{Opcode: nvme.OpRead, NSID: 1, PRP1: extraBase, PRP2: readOnly.Address}
	read.SetRange(0, 3*page/npitest.BlockBytes)
	equal(t, "the status", sq.status(read), nvme.Success)
	equal(t, "whether the data is right", bytes.Equal(bytes.Join([][]byte{low.bytes, high.bytes, third}, nil), disk), true)

	equal(t, "a write from read-only memory", sq.status(blockIO(nvme.OpWrite, 0, readOnly.Address)), nvme.Success)
	equal(t, "a read into read-only memory", sq.status(blockIO(nvme.OpRead, 0, readOnly.Address)), nvme.DataTransferError)
	equal(t, "the number of log lines", r.logged("does not share"), 0)
	equal(t, "a write from memory that is not shared", sq.status(blockIO(nvme.OpWrite, 0, 0)), nvme.DataTransferError)
	equal(t, "the number of log lines", r.logged("does not share"), 1)

	for range 3 * logLines {
		sq.run(blockIO(nvme.OpWrite, 0, 0))
	}
	equal(t, "the number of log lines in a flood", r.logs.Len(), logLines)
}

func TestUnmapCancelsOnlyTheCommandsThatUseTheMemory(t *testing.T) {
	var readable error
	r := newRig(t, func(r *rig) {
		r.device.OnCancel = func(io *bdev.Request) {
			region, _ := io.Data.Region()
			readable = region.Read(make([]byte, npitest.BlockBytes), 0)
		}
	})
	sq := r.createPair(2, 8)
	check(t, r.mapMemory(newFile(t, page).at(extraBase)))
	address, _ := r.alloc(page)
	r.device.Stall()
	victim, other := sq.submit(blockIO(nvme.OpWrite, 0, extraBase)), sq.submit(blockIO(nvme.OpWrite, 1, address))
	r.settle()

	check(t, r.unmap(extraBase, page))
	sq.cq.expect(victim, nvme.DataTransferError)
	equal(t, "the error in reading a write's data while it is cancelled", readable, nil)
	r.device.Release()
	sq.cq.expect(other, nvme.Success)
}

func TestQueuesWaitForTheirMemoryToReturn(t *testing.T) {
	for name, c := range map[string]struct{ take, give func(*rig) }{
		"unmapped": {
			func(r *rig) { check(r, r.unmap(ramBase, ramBytes)) },
			func(r *rig) { check(r, r.mapMemory(r.ram.at(ramBase))) },
		},
		"no bus master": {
			func(r *rig) { r.writeConfig(configCommand, commandMemory) },
			func(r *rig) { r.writeConfig(configCommand, commandMemory|commandBusMaster) },
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := doorbellKinds["shadow"](t)
			sq := r.createPair(2, 8)
			r.device.Stall()
			running := sq.submit(flush)
			r.settle()
			c.take(r)
			waiting := sq.submit(flush)
			r.device.Release()
			r.settle()
			equal(t, "the number of completions", sq.cq.collect(), 0)
			c.give(r)
			sq.cq.expect(running, nvme.Success)
			sq.cq.expect(waiting, nvme.Success)
		})
	}
}

// slowEngine is an accel driver that runs a read's copy only when it is drained.
type slowEngine struct{ pending, finished []*accel.Sequence }

func (*slowEngine) Name() string                       { return "slow" }
func (*slowEngine) Open(func()) (accel.Context, error) { return &slowEngine{}, nil }
func (e *slowEngine) Submit(s *accel.Sequence)         { e.pending = append(e.pending, s) }
func (*slowEngine) Close()                             {}

func (e *slowEngine) Drain() {
	for _, s := range e.pending {
		region, offset := s.Region()
		_ = region.Write(s.Buffer(), offset) // The test looks at the memory.
	}
	e.finished, e.pending = append(e.finished, e.pending...), nil
}

func (e *slowEngine) Poll() int {
	finished := e.finished
	e.finished = nil
	for _, s := range finished {
		s.Complete(0, nil)
	}
	return len(finished)
}

func TestMemoryIsTakenAwayOnlyAfterTheEngineHasFinished(t *testing.T) {
	for name, take := range map[string]func(*rig){
		"unmap":     func(r *rig) { check(r, r.unmap(extraBase, page)) },
		"disable":   func(r *rig) { r.write(nvme.RegCC, 0) },
		"FLR":       func(r *rig) { r.writeConfig(configDeviceControl, deviceControlFLR) },
		"delete":    func(r *rig) { r.mustAdmin(nvme.Command{Opcode: nvme.AdminDeleteSQ, CDW10: 2}) },
		"host left": func(r *rig) { r.do(r.f.Detach) },
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, func(r *rig) { r.driver = &slowEngine{} })
			buffer := newFile(t, page)
			check(t, r.mapMemory(buffer.at(extraBase)))
			r.device.Bytes()[0] = 1
			r.createPair(2, 8).submit(blockIO(nvme.OpRead, 0, extraBase))
			r.settle()
			equal(t, "the buffer before", buffer.bytes[0], 0)
			take(r)
			equal(t, "the buffer after", buffer.bytes[0], 1)
		})
	}
}

func TestFaultStopsTheController(t *testing.T) {
	if !faulttest.BusErrorsHaveAddresses(t) {
		t.Skip("a bus error has no address here")
	}
	for name, prepare := range map[string]func(*rig) (touch func()){
		"data": func(r *rig) func() {
			sq := r.createPair(2, 8)
			return func() { sq.submit(blockIO(nvme.OpRead, 0, extraBase)) }
		},
		"PRP list": func(r *rig) func() {
			sq := r.createPair(2, 8)
			return func() {
				sq.submit(nvme.Command{Opcode: nvme.OpRead, NSID: 1, PRP1: ramBase, PRP2: extraBase, CDW12: 63})
			}
		},
		"submission queue": func(r *rig) func() {
			sq := r.newSQ(2, 8, r.createCQ(2, 8))
			sq.address = extraBase
			r.mustAdmin(sq.creation(nvme.AdminCreateSQ, 2<<16))
			return func() { sq.submit(flush) }
		},
		"completion queue": func(r *rig) func() {
			cq := r.newCQ(2, 8)
			cq.address = extraBase
			r.mustAdmin(cq.creation(nvme.AdminCreateCQ, 0))
			sq := r.createSQ(2, 8, cq)
			return func() { sq.submit(flush) }
		},
		"shadow doorbells": func(r *rig) func() {
			r.mustAdmin(nvme.Command{Opcode: nvme.AdminDoorbellBufferConfig, PRP1: extraBase, PRP2: extraBase + page})
			sq := r.createPair(2, 8)
			return func() { sq.submit(flush) }
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			shrinking := newFile(t, 2*page)
			check(t, r.mapMemory(shrinking.at(extraBase)))
			touch := prepare(r)
			check(t, unix.Ftruncate(shrinking.fd, 0))
			touch()
			r.settle()
			equal(t, "the failure", r.f.status().Failure, errHostFault.Error())
			equal(t, "CSTS", r.read(nvme.RegCSTS), nvme.CSTSReady|nvme.CSTSFatal)
			r.enable()
			equal(t, "the status after a reset", r.createPair(2, 8).status(flush), nvme.Success)
		})
	}
}
