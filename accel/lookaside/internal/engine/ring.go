package engine

import (
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/npid-project/npid/accel/xts"
)

// RingSize is the number of descriptors in a ring, and of entries in each key table.
const RingSize = 512

// Ring is one producer's context. Only that producer calls its methods. It may
// change an entry of a key table while no unretired chain names it.
type Ring struct {
	Spaces     [RingSize]AddressSpace
	CipherKeys [RingSize]*xts.Key

	descriptors [RingSize]Descriptor
	statuses    [RingSize]statusBlock // a chain's is at the index of its first descriptor

	engine    *Engine
	interrupt func()

	// The indexes only grow, and retired <= read <= write.
	_       [64]byte
	retired uint64
	helper  *executor // for the chains that the producer runs itself
	_       [64]byte
	write   atomic.Uint64
	_       [64]byte
	read    atomic.Uint64
	running atomic.Int32 // chains taken and not yet done
	stopped atomic.Bool
	taking  sync.Mutex // held while a chain is taken, and to stop
}

// Free is the number of descriptors that Submit has room for.
func (r *Ring) Free() int { return RingSize - int(r.write.Load()-r.retired) }

// Submit links 1 to MaxChain descriptors, which must fit, and rings the doorbell.
func (r *Ring) Submit(chain []Descriptor) {
	if len(chain) == 0 || len(chain) > min(MaxChain, r.Free()) {
		panic("engine: chain is empty or does not fit")
	}
	write := r.write.Load()
	r.statuses[write%RingSize].code.Store(uint32(Pending))
	for i, d := range chain {
		d.Flags &^= FlagMore
		if i < len(chain)-1 {
			d.Flags |= FlagMore
		}
		r.descriptors[(write+uint64(i))%RingSize] = d
	}
	r.write.Store(write + uint64(len(chain)))
	r.doorbell()
}

func (r *Ring) doorbell() {
	if r.engine.unstaffed.Load() {
		r.interrupt()
	} else {
		r.engine.rouse()
	}
}

// Retire returns the outcome of the oldest chain and frees its descriptors, unless that is Pending.
func (r *Ring) Retire() (code Code, crc uint32) {
	if r.retired == r.write.Load() {
		return Pending, 0
	}
	if r.engine.unstaffed.Load() && !r.stopped.Load() {
		r.runNext(r.helper, false)
	}
	status := &r.statuses[r.retired%RingSize]
	if code = Code(status.code.Load()); code == Pending {
		return Pending, 0
	}
	for more := true; more; r.retired++ {
		more = r.descriptors[r.retired%RingSize].Flags&FlagMore != 0
	}
	return code, status.crc
}

// Stop returns once no worker is in a chain of this ring. None takes another before Resume.
func (r *Ring) Stop() {
	r.taking.Lock()
	r.stopped.Store(true)
	r.taking.Unlock()
	for r.running.Load() > 0 {
		runtime.Gosched()
	}
}

// Drain runs what is left in a stopped ring on the caller's core, so that a
// reset or an unmap does not wait behind other rings.
func (r *Ring) Drain() {
	for r.read.Load() != r.write.Load() {
		r.runNext(r.helper, true)
	}
}

// Resume lets the workers go on from the read index.
func (r *Ring) Resume() {
	r.stopped.Store(false)
	if r.ready() {
		r.doorbell()
	}
}

// Close stops the ring for good. Chains that have not begun never run.
func (r *Ring) Close() {
	r.Stop()
	r.engine.remove(r)
}

func (r *Ring) ready() bool { return r.read.Load() != r.write.Load() && !r.stopped.Load() }

// runNext runs one chain, if one can start.
func (r *Ring) runNext(x *executor, draining bool) bool {
	var private [MaxChain]Descriptor
	index, chain := r.take(private[:0], draining)
	if len(chain) == 0 {
		return false
	}
	code, crc := x.runChain(r, chain)
	status := &r.statuses[index%RingSize]
	status.crc = crc
	status.code.Store(uint32(code))
	r.interrupt() // Before the count falls, so that none follows Close.
	r.running.Add(-1)
	return true
}

// take appends the chain at the read index to chain, and moves the index past it.
func (r *Ring) take(chain []Descriptor, draining bool) (index uint64, _ []Descriptor) {
	if r.read.Load() == r.write.Load() {
		return 0, nil
	}
	r.taking.Lock()
	defer r.taking.Unlock()
	index = r.read.Load()
	if index == r.write.Load() || r.stopped.Load() && !draining {
		return 0, nil
	}
	if r.descriptors[index%RingSize].Flags&FlagFence != 0 && r.running.Load() > 0 {
		return 0, nil
	}
	for len(chain) == 0 || chain[len(chain)-1].Flags&FlagMore != 0 {
		chain = append(chain, r.descriptors[(index+uint64(len(chain)))%RingSize])
	}
	r.running.Add(1)
	r.read.Store(index + uint64(len(chain)))
	return index, chain
}
