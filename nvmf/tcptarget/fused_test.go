package tcptarget_test

import (
	"bytes"
	"slices"
	"testing"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvmf/tcptarget"
)

// newFusingQueue is an I/O queue to a namespace that takes fused pairs.
func newFusingQueue(t *testing.T) *peer {
	g := newRig(t, tcptarget.Config{})
	must(t, g.subsystem.RemoveNamespace(1))
	must(t, g.subsystem.AddDisk(1, [16]byte{1}, bdev.NewDisk(g.device, bdev.DiskOptions{SoleWriter: true})))
	_, queue := g.associate(bothDigests)
	return queue
}

func fusedPair() (compare, write nvme.Command) {
	compare, write = blockCommand(nvme.OpCompare, 1, 0, blockBytes), blockCommand(nvme.OpWrite, 2, 0, blockBytes)
	compare.Flags, write.Flags = nvme.FlagsFuseFirst, nvme.FlagsFuseSecond
	return compare, write
}

func (p *peer) blockCapsule(command nvme.Command, data []byte) []byte {
	command.SetSGL(nvme.SGLDescriptor{Type: nvme.SGLInCapsule, Length: blockBytes})
	return p.capsule(command, data)
}

// expectStatuses reads the answers to the commands with ids from 1 on, in any order.
func (p *peer) expectStatuses(want ...nvme.Status) {
	p.Helper()
	for range want {
		completion := p.response()
		equal(p, "a status", completion.Status().Code(), want[completion.CID-1])
	}
}

func (p *peer) expectBlock(want []byte) {
	p.Helper()
	equal(p, "whether the block is right", bytes.Equal(p.fetch(blockCommand(nvme.OpRead, 9, 0, blockBytes), blockBytes), want), true)
}

func TestFusedDataComesInAnyOrder(t *testing.T) {
	p, zeroes, one, two := newFusingQueue(t), make([]byte, blockBytes), noise(1, blockBytes), noise(2, blockBytes)
	compare, write := fusedPair()
	p.write(p.blockCapsule(compare, zeroes))
	p.answer(p.ask(write, blockBytes), one)
	p.expectStatuses(nvme.Success, nvme.Success)

	first, second := p.ask(compare, blockBytes), p.ask(write, blockBytes)
	p.answer(second, two)
	p.expectBlock(one) // Another command may run meanwhile.
	p.answer(first, one)
	p.expectStatuses(nvme.Success, nvme.Success)

	p.write(slices.Concat(p.blockCapsule(compare, one), p.blockCapsule(write, zeroes)))
	p.expectStatuses(nvme.CompareFailure, nvme.AbortedFailedFused)
	p.expectBlock(two)
}

func TestBrokenFusedPairsDoNotRun(t *testing.T) {
	p, zeroes := newFusingQueue(t), make([]byte, blockBytes)
	compare, write := fusedPair()
	first, second := p.blockCapsule(compare, zeroes), p.blockCapsule(write, noise(1, blockBytes))
	p.write(slices.Concat(first, p.capsule(nvme.Command{Opcode: nvme.OpFlush, NSID: 1, CID: 3}, nil), second))
	p.expectStatuses(nvme.AbortedMissingFused, nvme.AbortedMissingFused, nvme.Success)

	damaged := slices.Clone(first)
	damaged[len(damaged)-1]++
	p.write(slices.Concat(damaged, second))
	p.expectStatuses(nvme.TransientTransportError, nvme.AbortedMissingFused)

	p.write(slices.Concat(first, p.capsule(withTransfer(write, 128<<10), nil)))
	p.expectStatuses(nvme.InvalidSGLLength, nvme.InvalidSGLLength)
	p.expectBlock(zeroes)
	p.write(first) // The connection must close with it waiting.
}
