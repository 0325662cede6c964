package remote

import (
	"bytes"
	"cmp"
	"slices"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
)

const simFusedBlocks = 8

// pairUp requires the capsules of a fused pair to be next to each other.
func (c *simConn) pairUp(command *simCommand) {
	if c.held != nil {
		c.respond(c.held.CID, nvme.AbortedMissingFused, 0)
		c.held = nil
	}
	first := c.unpaired
	if (first != nil) != (command.Fuse() == nvme.FlagsFuseSecond) {
		c.world.t.Fatalf("the host parted a fused pair: %+v came after %+v", command.Command, first)
	}
	if c.unpaired = nil; first != nil {
		first.partner, command.partner = command, first
	} else if command.Fuse() == nvme.FlagsFuseFirst {
		c.unpaired = command
	}
}

// wholePair returns the Write, which stands for both commands, once both have their data.
func (command *simCommand) wholePair() *simCommand {
	switch {
	case command.partner == nil || !command.partner.complete:
		return nil
	case command.Opcode == nvme.OpCompare:
		return command.partner
	default:
		return command
	}
}

func (command *simCommand) compareAndWrite(ns *simNamespace) {
	if expected := command.partner.data; bytes.Equal(expected, ns.data[command.LBA()<<ns.format.LBADS:][:len(expected)]) {
		command.access(ns)
	} else {
		command.status = nvme.CompareFailure
	}
}

// answerPair gives the statuses that SPDK would, in either order, unless a test has chosen the Compare's.
func (command *simCommand) answerPair() {
	c, compare := command.conn, command.partner
	switch compare.status = cmp.Or(compare.status, command.status); command.status.Code() {
	case nvme.ReservationConflict:
		c.held = compare
		c.respond(command.CID, command.status, 0)
		return
	case nvme.CompareFailure:
		command.status = nvme.AbortedFailedFused
	case nvme.TransientTransportError:
		compare.status = nvme.AbortedMissingFused
	case nvme.WriteFault:
		compare.status = nvme.Success
	}
	order := []*simCommand{compare, command}
	if c.world.random != nil && c.world.random.IntN(2) == 0 {
		slices.Reverse(order)
	}
	for _, each := range order {
		c.respond(each.CID, each.status, 0)
	}
}

// chooseExpected mostly expects a version that each block may hold. A replayed request is never compared.
func (n *tenant) chooseExpected(r *simRequest, replayed bool) {
	for i := range uint64(r.Blocks) {
		possible := n.possible[r.LBA+i]
		version := possible[n.random.IntN(len(possible))]
		if replayed || n.random.IntN(20) == 0 {
			version = uint32(n.random.IntN(2))
		}
		r.expects = append(r.expects, version)
		r.expected.Bytes = append(r.expected.Bytes, blockContents(r.LBA+i, version)...)
	}
}

// checkPair holds a Compare and Write to its status. Only one of unknown fate may land without succeeding.
func (n *tenant) checkPair(r *simRequest) {
	mayMatch, mustMatch := true, true
	for i, expected := range r.expects {
		possible := &n.possible[r.LBA+uint64(i)]
		before := slices.DeleteFunc(slices.Clone(*possible), func(version uint32) bool { return version == r.version })
		mayMatch = mayMatch && slices.Contains(before, expected)
		mustMatch = mustMatch && !slices.ContainsFunc(before, func(version uint32) bool { return version != expected })
		if r.status != nvme.Success && r.status != bdev.UnknownFate {
			*possible = before
		}
	}
	switch {
	case r.status == nvme.Success && !mayMatch, r.status.Code() == nvme.CompareFailure && mustMatch:
		n.violated("block %d and on compared with versions %v, and gave %v", r.LBA, r.expects, r.status)
	case r.status == nvme.Success:
		n.outcome.swapped++
	case r.status == bdev.UnknownFate:
		n.outcome.doubted++
	}
	clear(r.expected.Bytes)
}
