package nvmf

import (
	"cmp"

	"github.com/npid-project/npid/nvme"
)

// Shutdown flushes the namespaces that have unflushed writes, all at once, and calls done, perhaps
// before it returns (NVMe 1.4, 7.6.2). A Reset, Close or second Shutdown that comes first calls it off.
func (c *Controller) Shutdown(done func(nvme.Status)) {
	c.cancelShutdown()
	s := &shutdown{controller: c, done: done, left: 1}
	c.shutdown = s
	for _, ns := range c.subsystem.active() {
		if ns.unflushed.Load() == allFlushed {
			continue
		}
		r := &Request{Transport: s, Command: nvme.Command{Opcode: nvme.OpFlush, NSID: ns.nsid, CID: noCommand}}
		s.flushes = append(s.flushes, r)
		s.left++
		r.begin(&c.admin)
		r.flushRange(ns.nsid, ns.nsid)
	}
	s.step(nvme.Success)
}

func (c *Controller) cancelShutdown() {
	if s := c.shutdown; s != nil {
		c.shutdown = nil
		for _, r := range s.flushes {
			r.Cancel()
		}
	}
}

// shutdown is the transport of the flushes that Shutdown makes.
type shutdown struct {
	controller *Controller
	flushes    []*Request
	left       int
	outcome    nvme.Status
	done       func(nvme.Status)
}

func (*shutdown) Map(*Request, int, bool) nvme.Status { return nvme.InternalError }

func (s *shutdown) Complete(r *Request) { s.step(r.Status) }

func (s *shutdown) step(status nvme.Status) {
	c := s.controller
	s.outcome = cmp.Or(s.outcome, status)
	if s.left--; s.left > 0 || c.shutdown != s {
		return
	}
	c.shutdown = nil
	if s.outcome == nvme.Success {
		c.state.running = 0
		c.state.cache = cacheUnreported // The next driver will ask again.
		c.applyFeatures()
	}
	s.done(s.outcome)
}

// Values of namespace.unflushed. Any higher one names a flush that started after the last write ended.
const (
	allFlushed uint64 = iota
	written
)

// noteWrite is called before the host learns that a write has ended.
func (ns *namespace) noteWrite() {
	if ns.unflushed.Load() != written { // Most writes only read the line that pollers share.
		ns.unflushed.Store(written)
	}
}

// beginFlush returns the value to give to endFlush if the flush succeeds.
func (ns *namespace) beginFlush() uint64 {
	flush := written + ns.flushes.Add(1)
	if ns.unflushed.Load() != allFlushed {
		ns.unflushed.Store(flush)
	}
	return flush
}

func (ns *namespace) endFlush(flush uint64) { ns.unflushed.CompareAndSwap(flush, allFlushed) }
