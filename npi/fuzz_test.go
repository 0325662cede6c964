package npi

import (
	"testing"
	"unsafe"

	"github.com/npid-project/npid/nvme"
)

// busyRig has queues on both pollers, with commands in flight.
func busyRig(t *testing.T) (*rig, *hostSQ) {
	r := doorbellKinds["shadow"](t)
	r.admin.submit(nvme.Command{Opcode: nvme.AdminAsyncEvent})
	home, other := r.createPair(1, 8), r.createPair(2, 8)
	r.device.Stall()
	home.submit(blockIO(nvme.OpRead, 0, ramBase+ramBytes/2))
	other.submit(flush)
	r.settle()
	return r, other
}

// recovers checks that a reset undoes whatever has happened.
func (r *rig) recovers() {
	r.device.Release()
	r.settle()
	r.do(r.f.Detach)
	r.do(func() { r.f.Attach(r.host) })
	check(r, r.mapMemory(r.ram.at(ramBase)))
	r.enable()
	equal(r, "the status after a reset", r.createPair(2, 8).status(flush), nvme.Success)
}

// FuzzRegisters takes accesses of 12 bytes: a kind, a length, an offset and a value.
func FuzzRegisters(f *testing.F) {
	const toConfig, reads, hurries, restarts = 1, 2, 4, 8
	access := func(kind uint8, offset uint16, value uint64) []byte {
		return le.AppendUint64(le.AppendUint16([]byte{kind, 4}, offset), value)
	}
	f.Add(append(access(hurries, nvme.RegCC, 0), access(0, nvme.RegCC, 0x460001)...))
	f.Add(append(access(hurries, nvme.RegCC, 0x464001), access(restarts, nvme.RegASQ, 1<<40)...))
	f.Add(append(access(0, nvme.RegDoorbells, 9), access(reads, nvme.RegCAP, 0)...))
	f.Add(append(access(toConfig|hurries, configCommand, 0), access(toConfig, configDeviceControl, deviceControlFLR)...))
	f.Fuzz(func(t *testing.T, script []byte) {
		r, _ := busyRig(t)
		for script = script[:min(len(script), 32*12)]; len(script) >= 12; script = script[12:] {
			kind, offset, data := script[0], uint64(le.Uint16(script[2:])), append([]byte{}, script[4:4+script[1]%9]...)
			[...]func(uint64, []byte){r.f.WriteBAR0, r.f.WriteConfig, r.f.ReadBAR0, r.f.ReadConfig}[kind&(toConfig|reads)](offset, data)
			if kind&hurries == 0 {
				r.settle()
			}
			if kind&restarts != 0 {
				r.restart()
			}
		}
		equal(t, "the damage to the block", r.damage(), nil)
		r.recovers()
	})
}

func (r *rig) damage() error {
	if r.f.block.registers.running == 0 {
		return nil
	}
	return r.f.block.checkQueues()
}

// FuzzCommands takes commands whose first reserved dword chooses the queue. They may overwrite the queues themselves.
func FuzzCommands(f *testing.F) {
	const data = ramBase + ramBytes/2
	read := blockIO(nvme.OpRead, 0, ramBase)
	read.CDW2 = 1
	sgl := read
	sgl.SetSGL(dataBlock(data, 512))
	f.Add(nvme.Marshal([]nvme.Command{
		{Opcode: nvme.AdminCreateCQ, PRP1: data, CDW10: 7<<16 | 3, CDW11: 3<<16 | 3},
		{Opcode: nvme.AdminCreateSQ, PRP1: data + page, CDW10: 7<<16 | 3, CDW11: 3<<16 | 1},
		{Opcode: nvme.AdminDeleteSQ, CDW10: 2},
		{Opcode: nvme.AdminDeleteCQ, CDW10: 2},
	}))
	f.Add(nvme.Marshal([]nvme.Command{{Opcode: nvme.AdminAbort, CDW10: 2 << 16}, sgl, read}))
	f.Add(nvme.Marshal([]nvme.Command{
		{Opcode: nvme.AdminDoorbellBufferConfig, PRP1: data, PRP2: data + page},
		{Opcode: nvme.AdminIdentify, PRP1: data + 8, PRP2: data + page, CDW10: 1},
	}))
	f.Fuzz(func(t *testing.T, commands []byte) {
		r, io := busyRig(t)
		for commands = commands[:min(len(commands), 12*nvme.CommandBytes)]; len(commands) >= nvme.CommandBytes; commands = commands[nvme.CommandBytes:] {
			var command nvme.Command
			copy(command.Bytes()[:], commands)
			[...]*hostSQ{r.admin, io}[command.CDW2&1].submit(command)
			if command.CDW2&2 != 0 {
				r.device.Release()
			}
			if command.CDW2&4 == 0 {
				r.settle()
			}
			if command.CDW2&8 != 0 {
				r.restart()
			}
			equal(t, "the damage to the block", r.damage(), nil)
		}
		r.recovers()
	})
}

// FuzzStateBlock takes changes of 4 bytes: a part of the block, an offset in it and a value.
func FuzzStateBlock(f *testing.F) {
	for part := range byte(9) {
		f.Add([]byte{part, 0, 0, 3, part, 4, 0, 200})
		f.Add([]byte{part, 24, 0, 255, part, 88, 0, 1})
	}
	f.Fuzz(func(t *testing.T, changes []byte) {
		r, _ := busyRig(t)
		b := r.f.block
		parts := [][]byte{
			bytesOf(b.device), bytesOf(b.registers), bytesOf((*[2]mappingRecord)(b.mappings)),
			bytesOf((*[6]paddedDoorbell)(b.doorbells[:])), bytesOf((*[4]sqRecord)(b.sqs[:])), bytesOf((*[4]cqRecord)(b.cqs[:])),
			bytesOf((*[2]slot)(b.slots[0])), bytesOf((*[2]slot)(b.slots[2])), bytesOf(b.controller),
		}
		for ; len(changes) >= 4; changes = changes[4:] {
			part := parts[int(changes[0])%len(parts)]
			part[int(le.Uint16(changes[1:]))%len(part)] = changes[3]
		}
		if b.device.maxQueues == 1 {
			t.Skip("a sound block, but the test needs two queue pairs")
		}
		r.restart()
		r.settle()
		r.recovers()
	})
}

func bytesOf[T any](p *T) []byte { return unsafe.Slice((*byte)(unsafe.Pointer(p)), unsafe.Sizeof(*p)) }
