package nvmf

import (
	"math/bits"
	"sync"
	"sync/atomic"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

// inactiveNamespace answers a valid NSID that has no namespace. Invalid Namespace is for an NSID that never can have one.
const inactiveNamespace = nvme.InvalidField | nvme.DoNotRetry

// namespaceSet has bit n-1 for NSID n.
type namespaceSet = uint64

type namespace struct {
	nsid       uint32
	id         [16]byte
	device     bdev.Device
	blockShift uint8

	refreshing sync.Mutex
	info       atomic.Pointer[bdev.Info] // spares each I/O a call down the stack of devices
}

func newNamespace(nsid uint32, id [16]byte, device bdev.Device) *namespace {
	ns := &namespace{nsid: nsid, id: id, device: device}
	ns.blockShift = uint8(bits.TrailingZeros(uint(ns.refresh().BlockBytes)))
	return ns
}

func (ns *namespace) refresh() *bdev.Info {
	ns.refreshing.Lock()
	defer ns.refreshing.Unlock()
	info := ns.device.Info()
	ns.info.Store(&info)
	return &info
}

// check says whether op may be done to a range of blocks.
func (ns *namespace) check(op bdev.Op, lba uint64, blocks uint32) nvme.Status {
	info := ns.info.Load()
	switch {
	case lba >= info.Blocks || uint64(blocks) > info.Blocks-lba:
		return nvme.LBAOutOfRange | nvme.DoNotRetry
	case info.ReadOnly && op.Modifies():
		return nvme.NamespaceWriteProtected | nvme.DoNotRetry
	}
	return nvme.Success
}

// group is a subsystem's part of one poller.
type group struct {
	subsystem *Subsystem
	poller    *poller.Poller
	channels  [MaxNamespaces]*channel
}

// channel is a namespace's part of one poller.
type channel struct {
	namespace *namespace
	device    bdev.Channel
	requests  *Request // the head of a list of those that use the channel
	closed    func()   // set once the channel is closing
	compares  compareBuffers
	stats     Stats
}

// channel returns nil unless nsid, which is valid, is active.
func (g *group) channel(nsid uint32) *channel {
	if ch := g.channels[nsid-1]; ch != nil {
		return ch
	}
	ns := g.subsystem.namespace(nsid)
	if ns == nil {
		return nil
	}
	ch := &channel{namespace: ns, device: ns.device.Open(g.poller)}
	g.channels[nsid-1] = ch
	return ch
}

func (g *group) closeChannel(nsid uint32, closed func()) {
	ch := g.channels[nsid-1]
	if ch == nil {
		closed()
		return
	}
	g.channels[nsid-1] = nil
	// Ending one request may end others, so the list is not safe to walk meanwhile.
	var requests []*Request
	for r := ch.requests; r != nil; r = r.next {
		r.orphaned = true
		requests = append(requests, r)
	}
	for _, r := range requests {
		if r.channel == ch {
			r.interrupt()
		}
	}
	ch.closed = closed
	if ch.requests == nil {
		ch.close()
	}
}

func (ch *channel) close() {
	ch.device.Close()
	ch.closed()
}

func (ch *channel) attach(r *Request) {
	r.channel, r.next = ch, ch.requests
	if r.next != nil {
		r.next.prev = r
	}
	ch.requests = r
}

func (ch *channel) detach(r *Request) {
	if r.prev == nil {
		ch.requests = r.next
	} else {
		r.prev.next = r.next
	}
	if r.next != nil {
		r.next.prev = r.prev
	}
	r.channel, r.next, r.prev = nil, nil, nil
	if ch.closed != nil && ch.requests == nil {
		// Not from inside the device's own callback.
		r.queue.group.poller.Post(ch.close)
	}
}
