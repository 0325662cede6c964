package conformance

import (
	"bytes"
	"testing"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/host/workload"
	"github.com/npid-project/npid/nvme"
)

func TestVerifiedLoadIsStoredAsCiphertext(t *testing.T) {
	everywhere(t, func(r *rig) {
		const span = 2 << 20
		commands := uint64(rounds(600))
		stats, err := workload.Verify(r.ctx, r.c, workload.VerifyOptions{Seed: 1, Queues: 3, Commands: commands, Range: workload.Range{Length: span}})
		r.must(err)
		if stats.Commands() < commands || stats.BlocksChecked == 0 {
			r.Errorf("did too little: %+v", stats)
		}
		if stored := r.drive.Stored.Bytes()[:span]; zero(stored) || bytes.Contains(stored, []byte(workload.BlockMagic)) {
			r.Error("the device holds nothing, or plaintext")
		}
	})
}

func TestWriteZeroes(t *testing.T) {
	everywhere(t, func(r *rig) {
		const size, blocks = 32 * page, 1000 // The zeroes are longer than any transfer.
		data := noise(size)
		r.write(0, data)
		r.write(blocks-8, data)
		r.run("write zeroes", r.ns.Command(nvme.OpWriteZeroes, 1, blocks), host.Buffer{}, nvme.Success)
		head, tail := r.read(0, size), r.read(blocks-8, size)
		if !zero(head[blockBytes:]) || !zero(tail[:9*blockBytes]) {
			r.Error("the range does not read as zeroes")
		}
		if !bytes.Equal(head[:blockBytes], data[:blockBytes]) || !bytes.Equal(tail[9*blockBytes:], data[9*blockBytes:]) {
			r.Error("blocks beside the range changed")
		}
		if zero(r.drive.Stored.Bytes()[blockBytes:][:blockBytes]) {
			r.Error("the device can see which blocks hold zeroes")
		}
	})
}

func TestCompare(t *testing.T) {
	everywhere(t, func(r *rig) {
		buffer := r.alloc(32 * page)
		copy(buffer.Bytes, noise(len(buffer.Bytes)))
		r.write(5, buffer.Bytes)
		compare := r.ns.Command(nvme.OpCompare, 5, len(buffer.Bytes)/blockBytes)
		r.run("equal", compare, buffer, nvme.Success)
		buffer.Bytes[len(buffer.Bytes)-1] ^= 1
		r.run("last bit differs", compare, buffer, nvme.CompareFailure)
	})
}

func TestDatasetManagement(t *testing.T) {
	everywhere(t, func(r *rig) {
		data := noise(8 * blockBytes)
		r.write(0, data)
		command := nvme.Command{Opcode: nvme.OpDatasetManagement, NSID: 1, CDW10: 1}
		ranges := r.list([]nvme.DSMRange{{LBA: 1, Blocks: 2}, {LBA: 6, Blocks: 1}})
		r.run("hints only", command, ranges, nvme.Success)
		command.CDW11 = nvme.DSMDeallocate
		r.run("beyond the end", command, r.list([]nvme.DSMRange{{LBA: 0, Blocks: 1}, {LBA: 1<<64 - 1, Blocks: 2}}), nvme.LBAOutOfRange)
		if !bytes.Equal(r.read(0, len(data)), data) {
			r.Error("blocks were deallocated unasked")
		}
		r.run("deallocate", command, ranges, nvme.Success)
		clear(data[1*blockBytes : 3*blockBytes])
		clear(data[6*blockBytes : 7*blockBytes])
		if !bytes.Equal(r.read(0, len(data)), data) {
			r.Error("the wrong blocks were deallocated")
		}
	})
}

func TestDurabilityReachesTheDevice(t *testing.T) {
	everywhere(t, func(r *rig) {
		gate := r.drive.Gate
		if r.c.Identity().VWC&1 == 0 {
			r.Error("the device's write cache is not advertised")
		}
		write := r.ns.Command(nvme.OpWrite, 0, 1)
		r.run("write", write, r.alloc(blockBytes), nvme.Success)
		write.CDW12 |= nvme.ForceUnitAccess
		r.run("write with FUA", write, r.alloc(blockBytes), nvme.Success)
		r.run("flush", nvme.Command{Opcode: nvme.OpFlush, NSID: 1}, host.Buffer{}, nvme.Success)
		if gate.FUAWrites.Load() != 1 || gate.Flushes.Load() != 1 {
			r.Errorf("the device saw %d FUA writes and %d flushes, want one of each", gate.FUAWrites.Load(), gate.Flushes.Load())
		}
		r.admin("turn the cache off", setFeature(nvme.FeatureVolatileWriteCache, 0), nvme.Success)
		r.write(0, noise(blockBytes))
		if gate.FUAWrites.Load() != 2 {
			r.Error("a write was cached with the cache off")
		}
	})
}

func TestBadIOCommands(t *testing.T) {
	everywhere(t, func(r *rig) {
		buffer, last := r.alloc(33*page), r.ns.Blocks-1
		paint(buffer)
		with := func(change func(*nvme.Command)) nvme.Command {
			command := r.ns.Command(nvme.OpRead, 0, 1)
			change(&command)
			return command
		}
		for what, c := range map[string]struct {
			command nvme.Command
			want    nvme.Status
		}{
			"unknown opcode":      {with(func(c *nvme.Command) { c.Opcode = 0x7e }), nvme.InvalidOpcode},
			"Fabrics opcode":      {with(func(c *nvme.Command) { c.Opcode = nvme.OpFabrics }), nvme.InvalidOpcode},
			"fused":               {with(func(c *nvme.Command) { c.Flags = 1 }), nvme.InvalidField},
			"namespace 0":         {with(func(c *nvme.Command) { c.NSID = 0 }), nvme.InvalidNamespace},
			"namespace beyond NN": {with(func(c *nvme.Command) { c.NSID = r.c.Identity().NN + 1 }), nvme.InvalidNamespace},
			"inactive namespace":  {with(func(c *nvme.Command) { c.NSID = 2 }), nvme.InvalidField},
			"beyond the end":      {r.ns.Command(nvme.OpRead, last+1, 1), nvme.LBAOutOfRange},
			"across the end":      {r.ns.Command(nvme.OpWrite, last, 2), nvme.LBAOutOfRange},
			"range that wraps":    {r.ns.Command(nvme.OpRead, 1<<64-1, 2), nvme.LBAOutOfRange},
			"zeroes across it":    {r.ns.Command(nvme.OpWriteZeroes, 1, 65536), nvme.LBAOutOfRange},
			"longer than MDTS":    {r.ns.Command(nvme.OpRead, 0, 32*page/blockBytes+1), nvme.InvalidField},
		} {
			if got := r.run(what, c.command, buffer, c.want); got.Status()&nvme.DoNotRetry == 0 {
				r.Errorf("%s: the host is invited to retry", what)
			}
		}
		if !painted(buffer) {
			r.Error("a refused command moved data")
		}
		r.read(last, blockBytes)
	})
}

func TestAReadOnlyNamespaceRefusesChanges(t *testing.T) {
	everywhere(t, func(r *rig) {
		r.drive.Change(func(info *bdev.Info) { info.ReadOnly = true })
		if !r.namespace(1).ReadOnly {
			r.Error("Identify does not say so")
		}
		r.run("write", r.ns.Command(nvme.OpWrite, 0, 1), r.alloc(blockBytes), nvme.NamespaceWriteProtected)
		r.run("write zeroes", r.ns.Command(nvme.OpWriteZeroes, 0, 1), host.Buffer{}, nvme.NamespaceWriteProtected)
		r.read(0, blockBytes)
	})
}

func TestSMARTCountsTheIO(t *testing.T) {
	everywhere(t, func(r *rig) {
		stats, err := workload.Verify(r.ctx, r.c, workload.VerifyOptions{Commands: uint64(rounds(300)), Range: workload.Range{Length: 1 << 20}})
		r.must(err)
		r.reset() // The counters are for life.
		log, err := r.c.SMART(r.ctx)
		r.must(err)
		units := func(size uint64) uint64 { return (size + 511_999) / 512_000 }
		got := [5]uint64{log.HostReads.Low, log.HostWrites.Low, log.DataUnitsRead.Low, log.DataUnitsWritten.Low, log.ErrorLogEntries.Low}
		if want := [5]uint64{stats.Reads, stats.Writes, units(stats.BytesRead), units(stats.BytesWritten), 0}; got != want {
			r.Errorf("reads, writes, units of each and errors are %v, want %v", got, want)
		}
	})
}

func TestTheErrorLogNamesTheCommand(t *testing.T) {
	everywhere(t, func(r *rig) {
		wild := r.ns.Command(nvme.OpWrite, 3, 1)
		wild.PRP1 = nowhere
		first := r.run("wild write", wild, host.Buffer{}, nvme.DataTransferError)
		r.drive.Gate.Fail(nvme.UnrecoveredReadError)
		second := r.run("failed read", r.ns.Command(nvme.OpRead, 77, 1), r.alloc(blockBytes), nvme.UnrecoveredReadError)
		var entries [3]nvme.ErrorEntry
		r.must(r.c.Log(r.ctx, nvme.LogError, &entries))
		for i, want := range []nvme.ErrorEntry{
			{Count: 2, SQID: 1, CID: second.CID, StatusPhase: second.StatusPhase, NSID: 1, LBA: 77},
			{Count: 1, SQID: 1, CID: first.CID, StatusPhase: first.StatusPhase, NSID: 1, LBA: 3},
			{},
		} {
			want.ParameterLocation, want.StatusPhase = entries[i].ParameterLocation, want.StatusPhase&^1|entries[i].StatusPhase&1
			if entries[i] != want {
				r.Errorf("entry %d is %+v, want %+v", i, entries[i], want)
			}
		}
		log, err := r.c.SMART(r.ctx)
		r.must(err)
		if log.MediaErrors.Low != 1 || log.ErrorLogEntries.Low != 2 {
			r.Errorf("SMART has %d media errors and %d entries, want 1 and 2", log.MediaErrors.Low, log.ErrorLogEntries.Low)
		}
	})
}
