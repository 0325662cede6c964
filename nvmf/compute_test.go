package nvmf_test

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"hash/crc32"
	"testing"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvmf"
)

// overBytes is a checksum of a range of bytes, which is not empty.
func overBytes(opcode uint8, first, end int) nvme.Command {
	command := blockCommand(opcode, uint64(first/blockBytes), uint32((end-1)/blockBytes-first/blockBytes+1))
	command.CDW13 = uint32(-end&(blockBytes-1))<<16 | uint32(first%blockBytes)
	return command
}

func (g *rig) loadSHA256(state []byte) uint32 {
	return uint32(g.ok(g.io(nvme.Command{Opcode: nvme.OpLoadSHA256, NSID: 1}, state)).Result)
}

// FuzzChecksums holds that a range, in two commands with a restart between them, has the checksums of its bytes.
func FuzzChecksums(f *testing.F) {
	f.Add(uint32(0), uint32(diskBytes/2), uint32(diskBytes))
	f.Add(uint32(5), uint32(6), uint32(511))
	f.Add(uint32(511), uint32(131073), uint32(900001))
	f.Fuzz(func(t *testing.T, a, b, c uint32) {
		if a >= b || b >= c || c > diskBytes {
			return
		}
		first, middle, end := int(a), int(b), int(c)
		g, next := newRig(t, 1, nvmf.ControllerConfig{}), newRig(t, 1, nvmf.ControllerConfig{})
		data := next.transfer(nvme.OpWrite, 1, g.transfer(nvme.OpWrite, 1, noise(1, diskBytes)))

		rest := overBytes(nvme.OpCRC32C, middle, end)
		rest.CDW14 = uint32(g.ok(g.io(overBytes(nvme.OpCRC32C, first, middle), nil)).Result)
		equal(t, "the CRC", next.ok(next.io(rest, nil)).Result, uint64(crc32.Checksum(data[first:end], crc32.MakeTable(crc32.Castagnoli))))

		start, rest := overBytes(nvme.OpSHA256, first, middle), overBytes(nvme.OpSHA256, middle, end)
		equal(t, "the digest of one command", [32]byte(g.ok(g.io(start, dirty(32))).data), sha256.Sum256(data[first:middle]))
		start.CDW15 = nvme.SHA256More
		state := g.ok(g.io(start, dirty(nvme.SHA256StateBytes))).data
		rest.CDW14 = g.loadSHA256(state)
		next.expect(next.io(rest, dirty(32)), nvme.CommandSequenceError)
		rest.CDW14 = next.loadSHA256(state)
		for range 2 { // It may be replayed.
			equal(t, "the digest of two", [32]byte(next.ok(next.io(rest, dirty(32))).data), sha256.Sum256(data[first:end]))
		}
	})
}

// Hosts carry the state across upgrades.
func TestSHA256StateKeepsItsLayout(t *testing.T) {
	g := newRig(t, 1, nvmf.ControllerConfig{})
	g.ok(g.io(blockCommand(nvme.OpWrite, 0, 1), dirty(blockBytes)))
	earlier, command := overBytes(nvme.OpSHA256, 0, 63), overBytes(nvme.OpSHA256, 0, 2)
	earlier.CDW15 = nvme.SHA256More
	g.ok(g.io(earlier, dirty(nvme.SHA256StateBytes))) // None of its bytes may show in the next.
	command.CDW15 = nvme.SHA256More
	const initial = "6a09e667bb67ae853c6ef372a54ff53a510e527f9b05688c1f83d9ab5be0cd19" // (FIPS 180-4)
	want := initial + "eeee" + hex.EncodeToString(make([]byte, 62)) + "0000000000000002"
	equal(t, "the state", hex.EncodeToString(g.ok(g.io(command, dirty(nvme.SHA256StateBytes))).data), want)
}

func TestOnlyTheLatestStatesAreKept(t *testing.T) {
	g := newRig(t, 1, nvmf.ControllerConfig{})
	command := blockCommand(nvme.OpSHA256, 0, 1)
	command.CDW14 = g.loadSHA256(dirty(nvme.SHA256StateBytes))
	for range 64 {
		g.ok(g.io(command, dirty(32)))
		g.loadSHA256(noise(1, nvme.SHA256StateBytes))
	}
	g.expect(g.io(command, dirty(32)), nvme.CommandSequenceError)
}

// A state has up to 63 bytes of plaintext, and a command over no bytes gives it back to whoever guesses its handle.
func TestALoadedStateServesOnlyItsHostAndVolume(t *testing.T) {
	for name, c := range map[string]struct {
		then func(*rig)
		nsid uint32
		want nvme.Status
	}{
		"the same volume":   {func(*rig) {}, 1, nvme.Success},
		"another namespace": {func(*rig) {}, 2, nvme.CommandSequenceError},
		"after a reset":     {func(g *rig) { g.controller.Reset() }, 1, nvme.CommandSequenceError},
		"the NSID's next volume": {func(g *rig) {
			g.remove(1)
			g.must(g.subsystem.AddNamespace(1, idOf(3), g.devices[2]))
		}, 1, nvme.CommandSequenceError},
	} {
		g := newRig(t, 2, nvmf.ControllerConfig{})
		handle := g.loadSHA256(noise(1, nvme.SHA256StateBytes))
		c.then(g)
		command := nvme.Command{Opcode: nvme.OpSHA256, NSID: c.nsid, CDW13: 256<<16 | 256, CDW14: handle, CDW15: nvme.SHA256More}
		equal(t, name, g.io(command, dirty(nvme.SHA256StateBytes)).Status.Code(), c.want)
	}
}

func TestPiecesThatArriveOutOfOrderAreHashedInOrder(t *testing.T) {
	g := newRig(t, 0, nvmf.ControllerConfig{})
	disk := g.addDisk(1, bdev.DiskOptions{})
	data := g.transfer(nvme.OpWrite, 1, noise(1, diskBytes))
	var resume func()
	g.whileTurning(func() { resume, _ = disk.Quiesce(t.Context(), pieceBlocks, 1) })
	x := g.io(blockCommand(nvme.OpSHA256, 0, diskBlocks), dirty(32))
	resume()
	g.settle()
	equal(t, "the digest", [32]byte(g.ok(x).data), sha256.Sum256(data))
}

func TestHashingTakesManyTurns(t *testing.T) {
	g := newRig(t, 1, nvmf.ControllerConfig{})
	x := newExchange(blockCommand(nvme.OpSHA256, 0, diskBlocks), dirty(32))
	g.ioQueue().Execute(&x.Request)
	g.poller.Turn()
	g.poller.Turn()
	g.pending(x)
	x.Cancel()
	g.settle()
	equal(t, "the host's buffer is untouched", bytes.Equal(g.expect(x, nvme.AbortRequested).data, dirty(32)), true)
}

func TestBlockMap(t *testing.T) {
	g := newRig(t, 1, nvmf.ControllerConfig{})
	const first, blocks = 3, 1001
	data, want := make([]byte, diskBytes), append(make([]byte, 128), 0xee)
	data[first*blockBytes-1], data[(first+blocks)*blockBytes] = 1, 1
	for i, block := range []int{0, 9, 255, 256, blocks - 1} {
		data[(first+block)*blockBytes+i*127] = 1
		want[block/8] |= 1 << (block % 8)
	}
	g.transfer(nvme.OpWrite, 1, data)
	x := g.ok(g.io(blockCommand(nvme.OpBlockMap, first, blocks), dirty(len(want))))
	equal(t, "the map", hex.EncodeToString(x.data), hex.EncodeToString(want))
	equal(t, "the count", x.Result, 5)
}

func TestBadComputations(t *testing.T) {
	g := newRig(t, 1, nvmf.ControllerConfig{})
	for name, command := range map[string]nvme.Command{
		"a count past its field": {Opcode: nvme.OpSHA256, CDW12: 1 << 16},
		"a whole block skipped":  {Opcode: nvme.OpCRC32C, CDW12: 1, CDW13: blockBytes},
		"less than nothing":      {Opcode: nvme.OpSHA256, CDW13: 300<<16 | 300},
		"an unknown flag":        {Opcode: nvme.OpSHA256, CDW15: 2},
		"part of a block's bit":  {Opcode: nvme.OpBlockMap, CDW13: 1},
		"fused":                  {Opcode: nvme.OpVerify, Flags: 1},
	} {
		command.NSID = 1
		equal(t, name, g.io(command, dirty(128)).Status.Code(), nvme.InvalidField)
	}
	for _, opcode := range []uint8{nvme.OpVerify, nvme.OpCRC32C, nvme.OpSHA256, nvme.OpBlockMap} {
		g.expect(g.io(blockCommand(opcode, 1, diskBlocks), dirty(256)), nvme.LBAOutOfRange)
		g.expectCalls(1)
		g.devices[0].Fail(nvme.UnrecoveredReadError)
		g.expect(g.io(blockCommand(opcode, 0, diskBlocks), dirty(256)), nvme.UnrecoveredReadError)
		g.devices[0].Calls()
	}
}

func TestOffloadsAreCountedApartAndAllocateNothing(t *testing.T) {
	g := newRig(t, 0, nvmf.ControllerConfig{})
	memory, err := bdev.NewMemory(blockBytes, diskBlocks)
	g.must(err)
	disk := bdev.NewDisk(memory, bdev.DiskOptions{})
	g.must(g.subsystem.AddDisk(1, idOf(1), disk))
	const blocks, runs = 1000, 3
	exchanges := []*exchange{newExchange(copyTo(blocks, 0, from(1, 0, blocks)))}
	for _, opcode := range []uint8{nvme.OpVerify, nvme.OpCRC32C, nvme.OpSHA256, nvme.OpBlockMap} {
		exchanges = append(exchanges, newExchange(blockCommand(opcode, 0, blocks), dirty(128)))
	}
	equal(t, "allocations", testing.AllocsPerRun(runs-1, func() {
		for _, x := range exchanges {
			g.ioQueue().Execute(&x.Request)
			g.settle()
		}
	}), 0)
	var activity *bdev.Activity
	g.whileTurning(func() { activity = disk.Activity() })
	equal(t, "the host's reads and writes", activity.Stats, bdev.Stats{})
	for kind, stats := range activity.Offloads {
		equal(t, bdev.OffloadKind(kind).String(), [2]uint64{stats.Commands, stats.Bytes}, [2]uint64{runs, runs * blocks * blockBytes})
	}
	log := g.smart()
	equal(t, "the data units of Verify and Copy", [2]uint64{log.DataUnitsRead.Low, log.DataUnitsWritten.Low}, [2]uint64{runs, runs})
}
