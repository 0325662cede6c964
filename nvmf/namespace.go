package nvmf

import (
	"math/bits"
	"sync"
	"sync/atomic"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

// inactiveNamespace answers a valid NSID that has no namespace. Invalid Namespace
// is for an NSID that never can have one (NVMe 1.4, 6.1).
const inactiveNamespace = nvme.InvalidField | nvme.DoNotRetry

// namespaceSet has bit n-1 for NSID n.
type namespaceSet = uint64

const everyNamespace = ^namespaceSet(0)

type namespace struct {
	nsid uint32
	id   [16]byte
	disk *bdev.Disk

	reservations *reservations // nil unless the subsystem has them
	proxy        *proxy        // nil unless the disk is shared

	unflushed    atomic.Uint64 // allFlushed, written, or a flush's number
	flushes      atomic.Uint64
	failingSince atomic.Int64 // when an outage failed its first command, or zero

	mu       sync.Mutex
	counters []*queueCounters // one for each poller

	shown Identifiers
}

func (ns *namespace) newCounters() *queueCounters {
	ns.mu.Lock()
	defer ns.mu.Unlock()
	ns.counters = append(ns.counters, new(queueCounters))
	return ns.counters[len(ns.counters)-1]
}

func (ns *namespace) allCounters() []*queueCounters {
	ns.mu.Lock()
	defer ns.mu.Unlock()
	return ns.counters
}

func (ns *namespace) blockShift() uint8 {
	return uint8(bits.TrailingZeros(uint(ns.disk.Info().BlockBytes)))
}

// group is a subsystem's part of one poller.
type group struct {
	subsystem *Subsystem
	poller    *poller.Poller
	channels  [MaxNamespaces]channel
	offloads  []*offload // spare ones
}

// channel is a namespace's part of one poller.
type channel struct {
	disk       *bdev.DiskChannel
	namespace  *namespace
	counters   *queueCounters
	blockShift uint8
}

// channel has no disk unless nsid, which is valid, is active.
func (g *group) channel(nsid uint32) channel {
	ch := &g.channels[nsid-1]
	if ch.disk == nil {
		if ns := g.subsystem.namespace(nsid); ns != nil {
			*ch = channel{ns.disk.Channel(g.poller), ns, ns.newCounters(), ns.blockShift()}
		}
	}
	return *ch
}
