package remote

import (
	"bytes"
	"cmp"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/tcp"
)

// leastFusedDepth is the shallowest queue of which a slow volume's half still takes a pair.
const leastFusedDepth = 4

// fusedBlocksOf is the longest Compare and Write that a namespace takes, or zero (NVMe 1.4, 5.15.2.1 and 5.15.2.2).
func fusedBlocksOf(id *nvme.IdentifyNamespace, controller *tcp.Info) uint32 {
	if controller.Identify.FUSES&nvme.FUSESCompareAndWrite == 0 || controller.QueueDepth < leastFusedDepth {
		return 0
	}
	unit := controller.Identify.ACWU
	if id.NSFEAT&nvme.NSFEATAtomicSizes != 0 {
		if id.NABSN != 0 || id.NABSPF != 0 { // A longer one could cross an atomic boundary.
			return 1
		}
		unit = cmp.Or(id.NACWU, unit)
	}
	return min(uint32(unit)+1, bdev.MaxFusedBytes>>id.Format().LBADS)
}

// pair is a task's state for a Compare and Write. The task's own command is the Write. Both commands send copies of
// the host's data, so neither can lose its data after the other has left.
type pair struct {
	task      *task // nil once that is released
	pollGroup *pollGroup

	expected, data fusedData
	// stored is what the blocks held when they were last read, and stands in for expected if any is in zeroBlocks.
	stored     fusedData
	zeroBlocks uint8 // a bit for each cipher block that is expected to read as zeroes
	unitBytes  int   // the size of such a block
	surveyed   bool  // stored is worth trying

	copying    int // sequences that the accel driver holds
	copyErr    error
	compare    tcp.Command
	unanswered int

	compareResult, writeResult tcp.Result

	nudge     tcp.Command // see nudgeCompare
	discarded fusedData

	copied              func(error)
	ownDone, commonDone func(tcp.Result) // the Done of the task's command, now and afterwards
}

// fusedData is blocks in the form in which the target has them.
type fusedData struct {
	sequence accel.Sequence
	region   accel.Region
}

func newPair() *pair {
	p := new(pair)
	for _, d := range []*fusedData{&p.expected, &p.data, &p.stored, &p.discarded} {
		d.region.Bytes = make([]byte, bdev.MaxFusedBytes)
	}
	p.copied, p.ownDone = p.copyDone, p.commandDone
	p.compare.Done = func(result tcp.Result) {
		p.compareResult = result
		p.answered()
	}
	p.nudge.Done = func(tcp.Result) { p.answered() }
	return p
}

// advancePair takes the next step of a Compare and Write, whose blocks have no write fence.
func (t *task) advancePair(to *route) {
	switch p := t.pair; {
	case t.request.Blocks > to.fusedBlocks.Load():
		t.finish(nvme.InvalidField | nvme.DoNotRetry)
	case p == nil:
		t.startPair()
	case p.zeroBlocks != 0 && !p.surveyed:
		p.prepare(&t.command, to, nvme.OpRead, 0, &p.stored)
		t.child = span{}
		t.send(to)
	default:
		expected := &p.expected
		if p.zeroBlocks != 0 {
			expected = &p.stored
		}
		p.prepare(&p.compare, to, nvme.OpCompare, nvme.FlagsFuseFirst, expected)
		p.prepare(&t.command, to, nvme.OpWrite, nvme.FlagsFuseSecond, &p.data)
		if t.durable {
			t.command.NVMe.CDW12 |= nvme.ForceUnitAccess
		}
		t.willChange(t.remaining())
		t.command.First, t.command.TakeFirst, t.sentBlocks, p.unanswered = &p.compare, false, t.request.Blocks, 2
		t.send(to)
	}
}

// startPair runs the request's two sequences into the pair's own memory.
func (t *task) startPair() {
	g, r := t.channel.pollGroup, t.request
	p := g.freePairs.take(newPair)
	p.task, p.pollGroup, p.surveyed = t, g, false
	t.pair, p.commonDone, t.command.Done = p, t.command.Done, p.ownDone
	if p.copyErr = p.findZeroBlocks(&r.Comparison.Expected); p.copyErr != nil {
		t.finish(bdev.StatusOf(p.copyErr))
		return
	}
	p.copying = 2
	p.expected.copyFrom(&r.Comparison.Expected, p.copied)
	p.data.copyFrom(&r.Data, p.copied)
}

func (d *fusedData) copyFrom(source *accel.Sequence, done func(error)) {
	d.sequence.BeginSlice(source, 0, source.Size())
	d.sequence.Bind(d.region.Bytes[:source.Size()])
	d.sequence.Finish(done)
}

func (p *pair) copyDone(err error) {
	p.copyErr = cmp.Or(p.copyErr, err)
	switch p.copying--; {
	case p.copying > 0:
	case p.task == nil:
		p.pollGroup.freePairs.put(p)
	case p.copyErr != nil:
		p.task.finish(bdev.StatusOf(p.copyErr))
	default:
		p.task.advance()
	}
}

func isZero(data []byte) bool { return bytes.Equal(data, zeroes.Bytes[:len(data)]) }

// findZeroBlocks notes the blocks that have two stored forms: the ciphertext of zeroes, and the zeroes of a block
// that was never written or was deallocated.
func (p *pair) findZeroBlocks(expected *accel.Sequence) error {
	if p.zeroBlocks, p.unitBytes = 0, expected.Cipher().BlockBytes; p.unitBytes == 0 {
		return nil
	}
	region, offset := expected.Region()
	plain := p.stored.region.Bytes[:expected.Size()]
	if err := region.Read(plain, offset); err != nil {
		return err
	}
	for block := range len(plain) / p.unitBytes {
		if isZero(plain[block*p.unitBytes:][:p.unitBytes]) {
			p.zeroBlocks |= 1 << block
		}
	}
	return nil
}

// storedMatches reports whether stored would read as what the host expects.
func (p *pair) storedMatches() bool {
	for block := range p.task.request.Data.Size() / p.unitBytes {
		at := block * p.unitBytes
		stored := p.stored.region.Bytes[at:][:p.unitBytes]
		if !bytes.Equal(stored, p.expected.region.Bytes[at:][:p.unitBytes]) && (p.zeroBlocks&(1<<block) == 0 || !isZero(stored)) {
			return false
		}
	}
	return true
}

func (p *pair) prepare(out *tcp.Command, to *route, opcode, fuse uint8, data *fusedData) {
	r := p.task.request
	out.NVMe = nvme.Command{Opcode: opcode, Flags: fuse, NSID: to.nsid}
	out.NVMe.SetRange(r.LBA, r.Blocks)
	out.Data, out.Offset, out.Size = &data.sequence, 0, r.Data.Size()
	data.sequence.Begin(p.pollGroup.poller.Accel(), out.Size)
	data.sequence.AppendCopy(&data.region)
}

func (p *pair) commandDone(result tcp.Result) {
	if p.task.command.NVMe.Opcode == nvme.OpRead {
		p.surveyDone(result)
		return
	}
	if p.writeResult = result; p.unanswered == 2 && result.Status.Code() == nvme.ReservationConflict {
		p.nudgeCompare()
	}
	p.answered()
}

// nudgeCompare sends a read for no other purpose than to be the next command. SPDK checks the reservation of each
// command alone. If that refuses only the Write, it answers the Compare when a later command passes the check.
func (p *pair) nudgeCompare() {
	t := p.task
	p.prepare(&p.nudge, t.route, nvme.OpRead, 0, &p.discarded)
	p.unanswered++
	t.channel.queueOf(t.route).Submit(&p.nudge)
}

// surveyDone follows the read that shows which form each block has. If a block differs, the Compare failed at the
// moment of that read.
func (p *pair) surveyDone(result tcp.Result) {
	t := p.task
	switch from, wanted := t.pairCommandEnded(result); {
	case !wanted:
	case !succeeded(result):
		t.recover(from, result)
	case !p.storedMatches():
		t.finish(nvme.CompareFailure | nvme.DoNotRetry)
	default:
		p.surveyed = true
		t.advance()
	}
}

// answered waits for all results, which may come in either order.
func (p *pair) answered() {
	if p.unanswered--; p.unanswered > 0 {
		return
	}
	t := p.task
	result, unrun := verdictOf(p.compareResult, p.writeResult)
	wrote := succeeded(p.writeResult)
	if wrote && t.route.session.writeCache { // Even if the pair fails from here on, its host may read the blocks and keep them.
		t.route.noteWrite(&t.command)
		t.channel.noteCached(t.route)
	}
	switch from, wanted := t.pairCommandEnded(p.writeResult); {
	case !wanted:
	case wrote && p.compareResult.Outcome == tcp.Answered && !succeeded(p.compareResult): // The target did not fuse them.
		t.finish(bdev.UnknownFate)
	case wrote:
		t.blocksDone(from)
	case !unrun:
		t.failPair(from, result)
	case result.Status.Code() != nvme.CompareFailure:
		t.recover(from, result)
	case p.zeroBlocks != 0: // A block may only have changed from one form of zeroes to the other.
		p.surveyed = false
		t.advance()
	default:
		t.finish(nvme.CompareFailure | nvme.DoNotRetry)
	}
}

// verdictOf picks the result that explains why a pair failed, and reports whether its Write certainly had no effect.
func verdictOf(compare, write tcp.Result) (result tcp.Result, unrun bool) {
	aborted := func(r tcp.Result) bool {
		return r.Status.Code() == nvme.AbortedFailedFused || r.Status.Code() == nvme.AbortedMissingFused
	}
	switch code := write.Status.Code(); {
	case compare.Status.Code() == nvme.CompareFailure, aborted(write) && !aborted(compare) && !succeeded(compare):
		return compare, true
	case aborted(write):
		write.Status = nvme.InternalError // The pair was whole when it left, so it is worth another try.
		return write, true
	default:
		return write, write.Outcome == tcp.NotSent || compare.Status.Code() == nvme.AbortedMissingFused || refusedUnrun(code) || isVerdict(code)
	}
}

// failPair ends a pair that may have run. A second one would compare with what the first has written.
func (t *task) failPair(from *route, result tcp.Result) {
	switch code := result.Status.Code(); {
	case result.Outcome != tcp.Answered, code == nvme.TransientTransportError:
		t.finish(bdev.UnknownFate)
	case isRouteError(code):
		from.requestRevalidation()
		t.finish(bdev.UnknownFate)
	default:
		t.finish(code | nvme.DoNotRetry)
	}
}

// pairCommandEnded does the accounts of commandDone, and reports whether the request still waits.
func (t *task) pairCommandEnded(result tcp.Result) (from *route, wanted bool) {
	t.checkInFlight()
	c := t.channel
	from, t.route = t.route, nil
	atTarget := c.commandEnded(from, &t.command)
	c.meterOf(from).ended(&t.command, succeeded(result))
	if t.child.end != 0 {
		t.updateFence(from, result)
	}
	if t.request == nil {
		t.release()
		return from, false
	}
	t.request.AtTarget += atTarget
	return from, true
}

// cancelPair returns the status of a pair that is cancelled with status, once its command is withdrawn if it can be.
func (t *task) cancelPair(status nvme.Status) nvme.Status {
	if t.pair.copying > 0 {
		t.channel.pollGroup.poller.Accel().Drain()
	}
	if t.doneBlocks > 0 || t.route != nil && t.child.end != 0 {
		return bdev.UnknownFate
	}
	return status
}

func (t *task) releasePair() {
	p := t.pair
	t.pair, t.command.Done, p.task = nil, p.commonDone, nil
	if p.copying == 0 {
		p.pollGroup.freePairs.put(p)
	}
}
