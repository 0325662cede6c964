package remote

import (
	"encoding/binary"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/internal/reservation"
	"github.com/npid-project/npid/nvme"
)

const (
	cardRounds = 6
	cardBlocks = 6

	exclusion protection = "an exclusive volume"
	conflicts protection = "a target that refuses a preempted host"
	aborts    protection = "a target that aborts"
)

// rivalry is one seed's run of two cards that take one volume from each other. Writes have rising versions, and all
// of an owner's are above those of earlier owners. So a block whose version falls is a wrong block.
type rivalry struct {
	simulation
	owner, other *rivalCard
	terms        uint32
	seen, acked  [cardBlocks]uint32
}

type rivalCard struct {
	*simCard
	version uint32
	stored  Identity // as of its last time as the owner
	pending []*simRequest
}

func runRivalry(t *testing.T, seed int, off protection) (result outcome) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	simulate(t, func(_ *testing.T, w *world) {
		w.random = rand.New(rand.NewPCG(uint64(seed), 1))
		r := &rivalry{simulation: simulation{world: w, off: off, ports: []*simPort{w.newPort(), w.newPort()}}}
		r.setUp()
		for range cardRounds {
			r.issueSome(r.owner)
			cardFaults[r.random.IntN(len(cardFaults))](r)
			for range 3 {
				r.issueSome(r.owner)
				r.issueSome(r.other)
				r.run(r.upTo(700 * time.Millisecond))
			}
		}
		r.finish()
		result = r.outcome
	})
	return result
}

var cardFaults = []func(*rivalry){
	(*rivalry).takeOver,
	(*rivalry).freezeAndTakeOver,
	(*rivalry).freezeAndTakeOver,
	(*rivalry).freezeAHead,
	(*rivalry).restartTarget,
	func(r *rivalry) { r.note("a port is cut"); r.cut(r.ports[r.random.IntN(2)]) },
	func(r *rivalry) { r.crash(r.owner) },
	func(r *rivalry) { r.crash(r.other) },
}

func (r *rivalry) setUp() {
	r.owner, r.other = &rivalCard{simCard: r.newCard("a", r.ports...)}, &rivalCard{simCard: r.newCard("b", r.ports...)}
	rs := r.disk.reservations
	rs.admitsAll, rs.fakesAbort = r.off == conflicts, r.off == aborts
	if r.random.IntN(5) == 0 {
		rs.refuses = reservation.PreemptAndAbort
	}
	for _, c := range []*rivalCard{r.owner, r.other} {
		if c.spec.Policy = Policy(r.random.IntN(len(policyNames))); r.off == exclusion {
			c.spec.Exclusive = nil
		}
	}
	for _, p := range r.ports {
		p.intercept = func(c *simCommand) {
			if c.delay = r.upTo(5 * time.Millisecond); c.Opcode == nvme.OpWrite && r.random.IntN(3) == 0 {
				c.delay = r.upTo(2 * time.Second)
			}
			if rs.refuses != 0 && !c.conn.open() { // Without an abort, only the timer covers a write that has arrived.
				c.delay = 0
			}
		}
	}
	r.afterWrite = r.checkBlocks
	r.becomeOwner(r.owner)
}

func (r *rivalry) checkBlocks() {
	for lba := range r.seen {
		version := binary.LittleEndian.Uint32(r.disk.data[lba*blockBytes:])
		if version < r.seen[lba] {
			r.violated("block %d went from version %#x back to %#x", lba, r.seen[lba], version)
		}
		r.seen[lba] = version
	}
}

func (r *rivalry) becomeOwner(c *rivalCard) {
	c.spec.Intents = new(simIntents)
	c.attach()
	r.terms++
	c.version, c.stored = r.terms<<16, c.Identity()
}

func (r *rivalry) issueSome(c *rivalCard) {
	if c.drive == nil {
		return
	}
	for range 3 {
		lba := r.random.Uint64N(cardBlocks)
		if !slices.ContainsFunc(c.pending, func(other *simRequest) bool { return other.LBA == lba }) {
			c.version++
			r.issue(c, []bdev.Op{bdev.OpRead, bdev.OpWrite, bdev.OpWrite}[r.random.IntN(3)], lba, c.version)
		}
	}
	r.settle()
}

func (r *rivalry) issue(c *rivalCard, op bdev.Op, lba uint64, version uint32) *simRequest {
	request, least := &simRequest{hostIO: newIO(op, lba, 1).on(r.random.IntN(len(r.pollers))), version: version}, r.acked[lba]
	copy(request.memory.Bytes, blockContents(lba, version))
	request.then = func() {
		r.note("op %d on block %d, version %#x: %v", op, lba, version, request.status)
		if c.pending = without(c.pending, request); request.status != nvme.Success {
			return
		}
		r.outcome.succeeded++
		if found := binary.LittleEndian.Uint32(request.memory.Bytes); op == bdev.OpWrite {
			r.acked[lba] = max(r.acked[lba], version)
		} else if found < least {
			r.violated("block %d read as version %#x after %#x was written", lba, found, least)
		}
	}
	c.pending = append(c.pending, request)
	c.submit(request.hostIO)
	return request
}

// abandon ends a card's requests, and returns them.
func (r *rivalry) abandon(c *rivalCard) []*simRequest {
	r.settle()
	unfinished := c.pending
	c.pending = nil
	for _, request := range unfinished {
		request.then = nil
		c.cancel(request.hostIO)
	}
	return unfinished
}

func (r *rivalry) takeOver() {
	c := r.other
	r.note("the other card takes over")
	r.abandon(c)
	r.call(c.fabric.Close)
	c.frozen = false
	c.boot()
	c.with(takeOver)
	r.becomeOwner(c)
	r.owner, r.other = c, r.owner
}

func (r *rivalry) freezeAndTakeOver() {
	c := r.owner
	r.note("the owner freezes")
	c.frozen = true
	r.issueSome(c)
	r.takeOver()
	r.after(r.upTo(7*time.Second), func() { c.frozen = false })
}

func (r *rivalry) freezeAHead() {
	if !r.ports[0].silent && !r.ports[1].silent {
		r.note("a head freezes")
		r.freezeHead(r.ports[r.random.IntN(2)], r.upTo(25*time.Second))
	}
}

// restartTarget leaves the owner alone until it is back. A target that forgets cannot protect one that stays away.
func (r *rivalry) restartTarget() {
	if r.ports[0].silent || r.ports[1].silent {
		return
	}
	r.note("the target restarts and forgets")
	r.forget(r.ports...)
	r.other.frozen = false
	r.run(challengeTime + 2*longestBackOff)
}

// crash replays a card's writes in a new process. One that has lost the volume has not stored that.
func (r *rivalry) crash(c *rivalCard) {
	if c.drive == nil {
		return
	}
	if r.settle(); c == r.owner {
		c.stored = c.Identity()
	}
	intents, _ := c.spec.Intents.(*simIntents)
	c.spec.Intents = intents.successor(true, fenceTime)
	unfinished, rebooted := r.abandon(c), r.random.IntN(4) == 0
	r.note("a card crashes; the owner: %v, rebooted: %v", c == r.owner, rebooted)
	if rebooted {
		c.with(reboot)
	}
	c.restore(c.stored)
	for _, request := range unfinished {
		r.issue(c, request.Op, request.LBA, request.version).Replayed = true
	}
}

func (r *rivalry) finish() {
	r.await("the faults to end", time.Minute, func() bool { return len(r.agenda) == 0 && len(r.owner.pending) == 0 })
	for lba := range uint64(cardBlocks) {
		r.owner.version++
		r.issue(r.owner, []bdev.Op{bdev.OpRead, bdev.OpWrite}[lba%2], lba, r.owner.version)
	}
	last := slices.Clone(r.owner.pending)
	r.await("the last requests", time.Minute, func() bool { return len(r.owner.pending) == 0 })
	if slices.ContainsFunc(last, func(request *simRequest) bool { return request.status != nvme.Success }) {
		r.violated("the owner did not recover: %+v", r.owner.Status())
	}
	if r.other.drive != nil && r.off == nothing && !r.runUntil(fenceTime, func() bool { return r.other.Status().State == Lost }) {
		r.violated("the other card does not know that it has lost: %+v", r.other.Status())
	}
}

func TestSimulationOfTwoCards(t *testing.T) {
	first, end := seeds(*seedCount / 3)
	succeeded := 0
	for seed := first; seed < end; seed++ {
		result := runRivalry(t, seed, nothing)
		if succeeded += result.succeeded; result.violation != "" || t.Failed() {
			t.Fatalf("%s\nreplay with: go test ./bdev/remote -v -run '^%s$' -seed %d", result.violation, t.Name(), seed)
		}
	}
	if t.Logf("%d seeds: %d requests succeeded", end-first, succeeded); succeeded < (end-first)*cardBlocks*2 {
		t.Fatal("the simulation exercised too little")
	}
}

func TestSimulationOfTwoCardsFailsWithoutEachProtection(t *testing.T) {
	for _, off := range []protection{exclusion, conflicts, aborts} {
		t.Run(string(off), func(t *testing.T) {
			for seed := range 100 {
				if strings.HasPrefix(runRivalry(t, seed, off).violation, "block") {
					return
				}
			}
			t.Fatal("nothing went wrong, so the simulation does not test it")
		})
	}
}
