package remote

import (
	"bytes"
	"encoding/binary"
	"flag"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/crypto"
	"github.com/npid-project/npid/internal/pollertest"
	"github.com/npid-project/npid/nvme"
)

var (
	onlySeed  = flag.Int("seed", -1, "run only this seed of the simulation, and log its events")
	seedCount = flag.Int("seeds", 300, "how many seeds of the simulation to run")
)

const (
	simRequests = 150
	simBlocks   = 128 // few, so that requests keep meeting
)

// simulation is one seed's run: a host that checks every read against a model
// of the disk, over paths that fail in every way that the target can.
type simulation struct {
	*world
	ports     []*simPort
	spec      Spec
	drive     *drive
	encrypted bool
	fenced    *atomic.Bool // as the volume last reported

	// possible lists the versions that each block may hold. Version 0 is zeroes.
	possible [simBlocks][]uint32
	version  uint32
	pending  []*simRequest
	finished []*hostIO // whose memory nothing may touch any more

	outcome outcome
}

type simRequest struct {
	*hostIO
	version uint32
}

// outcome is what a run found.
type outcome struct {
	violation string
	trace     uint32 // a digest of every event
	succeeded int
	Counters
}

func runSeed(t *testing.T, seed int, newDriver driverMaker, settings Settings) (result outcome) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1)) // The fabric's goroutines then run only while the world waits.
	simulateWith(t, newDriver, func(_ *testing.T, w *world) {
		w.random, w.settings = rand.New(rand.NewPCG(uint64(seed), 0)), settings
		s := newSimulation(w)
		s.play()
		result = s.outcome
	})
	return result
}

func newSimulation(w *world) *simulation {
	s := &simulation{world: w, encrypted: w.random.IntN(2) == 0}
	withANA := w.random.IntN(2) == 0
	for range 1 + w.random.IntN(3) {
		p := w.newPort()
		mdts, capsule, ops := uint8(w.random.IntN(3)), uint32(w.random.IntN(3))*4096, uint16(w.random.IntN(2))
		p.identify = func(id *nvme.IdentifyController) {
			id.MDTS, id.IOCCSZ = mdts, (nvme.CommandBytes+capsule)/16
			id.ONCS &^= ops * nvme.ONCSWriteZeroes
		}
		if p.intercept = s.chooseFate; withANA {
			p.ana = ANAOptimized
		}
		s.ports = append(s.ports, p)
	}
	for block := range s.possible {
		s.possible[block] = []uint32{0}
	}
	s.spec = directSpec(s.ports...)
	s.spec.Policy = Policy(w.random.IntN(len(policyNames)))
	s.watchFences()
	s.use(w.attach(s.spec).Volume)
	return s
}

func (s *simulation) watchFences() {
	s.fenced = new(atomic.Bool)
	s.spec.Fenced = s.fenced.Store
}

func (s *simulation) use(v *Volume) {
	var top bdev.Device = v
	if s.encrypted {
		key, err := crypto.NewKey(bytes.Repeat([]byte{1}, 32), bytes.Repeat([]byte{2}, 32))
		if err == nil {
			top, err = crypto.NewDevice(v, key, crypto.Plain64)
		}
		if err != nil {
			s.t.Fatal(err)
		}
	}
	s.drive = s.open(v, top)
}

func (s *simulation) note(format string, args ...any) {
	line := time.Now().Format("04:05.000 ") + fmt.Sprintf(format, args...)
	s.outcome.trace = crc32.Update(s.outcome.trace, crc32.IEEETable, []byte(line))
	if *onlySeed >= 0 {
		s.t.Log(line)
	}
}

func (s *simulation) violated(format string, args ...any) {
	s.note("VIOLATION: "+format, args...)
	if s.outcome.violation == "" {
		s.outcome.violation = fmt.Sprintf(format, args...)
	}
}

func (s *simulation) upTo(limit time.Duration) time.Duration {
	return time.Duration(s.random.Int64N(int64(limit)))
}

func (s *simulation) chooseFate(c *simCommand) {
	c.delay = s.upTo(20 * time.Millisecond) // This reorders completions.
	switch roll := s.random.IntN(200); {
	case roll < 12:
		c.delay = s.upTo(4 * time.Second)
	case roll < 18:
		c.corrupt = true
	case roll < 19:
		c.mute = true
	case roll < 20:
		c.status = nvme.InternalPathError
	case roll < 21:
		c.status = nvme.WriteFault
	}
}

func (s *simulation) play() {
	for range simRequests {
		s.request()
		switch roll := s.random.IntN(100); {
		case roll < 6:
			s.breakPort(s.ports[s.random.IntN(len(s.ports))])
		case roll < 12 && len(s.pending) > 0:
			victim := s.pending[s.random.IntN(len(s.pending))]
			if s.settle(); !victim.done {
				s.drive.cancel(victim.hostIO)
			}
		case roll == 12:
			s.crash()
		}
		s.run(s.upTo(30 * time.Millisecond))
		if len(s.pending) >= 8 {
			s.await("a request", DefaultIOTimeout+tick, func() bool { return len(s.pending) < 8 })
		}
	}
	s.await("the last requests", DefaultIOTimeout+tick, func() bool { return len(s.pending) == 0 })
	s.finish()
}

// finish lets the target recover, reads the whole disk, and checks that nothing lands after Close.
func (s *simulation) finish() {
	for _, p := range s.ports {
		p.intercept = nil
	}
	s.await("the faults to end", time.Minute, func() bool { return len(s.agenda) == 0 })
	if last := s.issue(bdev.OpRead, 0, simBlocks, 0); !s.runUntil(DefaultIOTimeout, func() bool { return last.done }) || last.status != nvme.Success {
		s.violated("the volume did not recover: %v, %+v", last.status, s.drive.Status())
	}
	for _, p := range s.ports {
		p.intercept = func(c *simCommand) { c.delay = 3 * time.Second }
	}
	parting := s.issue(bdev.OpWrite, 0, 1, 0)
	s.settle()
	s.drive.cancel(parting.hostIO)
	s.cut(s.ports[0])
	s.count()
	s.drive.close()
	landed := s.landed
	if s.run(5 * time.Second); s.landed != landed {
		s.violated("a write landed after Close")
	}
	for _, io := range s.finished {
		if bytes.Count(io.memory.Bytes, []byte{poison}) != len(io.memory.Bytes) {
			s.violated("memory was written after its request completed")
		}
	}
}

func (s *simulation) count() {
	counters := s.drive.Status().Counters
	s.outcome.FencedWrites += counters.FencedWrites
	s.outcome.DigestErrors += counters.DigestErrors
	s.outcome.Retries += counters.Retries
}

func (s *simulation) breakPort(p *simPort) {
	switch kind := s.random.IntN(4); {
	case p.down || p.silent:
	case kind == 0:
		s.note("%s is down", p.address)
		p.down = true
		s.cut(p)
		s.after(s.upTo(12*time.Second), func() { p.down = false })
	case kind == 1:
		s.note("%s is silent", p.address)
		p.silent = true
		s.after(s.upTo(8*time.Second), func() { p.silent = false })
	case kind == 2 && p.ana != 0:
		state := []ANAState{ANANonOptimized, ANAInaccessible, ANAChange}[s.random.IntN(3)]
		s.note("%s is %v", p.address, state)
		p.setANA(state)
		s.after(s.upTo(6*time.Second), func() { p.setANA(ANAOptimized) })
	default:
		s.note("%s is cut", p.address)
		s.cut(p)
	}
}

// crash kills the process. Its successor runs the unfinished requests again.
func (s *simulation) crash() {
	s.settle()
	s.note("crash with %d requests", len(s.pending))
	s.count()
	identity, fenced, unfinished := s.drive.Identity(), s.fenced.Load(), s.pending
	s.pending = nil
	for _, r := range unfinished {
		r.then = nil
		s.drive.cancel(r.hostIO)
	}
	s.watchFences()
	s.use(s.restart(s.spec, identity, fenced))
	for _, r := range unfinished {
		s.issue(r.Op, r.LBA, r.Blocks, r.version).Replayed = true
	}
}

// request submits something that overlaps no pending request, as a file system would.
func (s *simulation) request() {
	ops := []bdev.Op{bdev.OpRead, bdev.OpRead, bdev.OpRead, bdev.OpWrite, bdev.OpWrite, bdev.OpWrite, bdev.OpFlush, bdev.OpDeallocate, bdev.OpWriteZeroes}
	op := ops[s.random.IntN(len(ops))]
	if op == bdev.OpFlush || op == bdev.OpWriteZeroes && s.encrypted {
		s.issue(bdev.OpFlush, 0, 0, 0)
		return
	}
	for range 10 {
		blocks := uint32(1 + s.random.IntN(1+s.random.IntN(40)))
		lba := s.random.Uint64N(simBlocks - uint64(blocks) + 1)
		if !slices.ContainsFunc(s.pending, func(r *simRequest) bool { return r.LBA < lba+uint64(blocks) && lba < r.LBA+uint64(r.Blocks) }) {
			s.issue(op, lba, blocks, 0)
			return
		}
	}
}

// issue submits a request. A write gets a new version unless it is given one.
func (s *simulation) issue(op bdev.Op, lba uint64, blocks, version uint32) *simRequest {
	r := &simRequest{newIO(op, lba, blocks).on(s.random.IntN(len(s.pollers))), version}
	if op == bdev.OpWrite && version == 0 {
		s.version++
		r.version = s.version
	}
	for i := range uint64(blocks) {
		if op == bdev.OpWrite {
			copy(r.memory.Bytes[i*blockBytes:], blockContents(lba+i, r.version))
		}
		if op.Modifies() {
			s.possible[lba+i] = append(s.possible[lba+i], r.version)
		}
	}
	s.note("submit op %d, blocks %d+%d, version %d, poller %d", op, lba, blocks, r.version, r.poller)
	r.then = func() { s.completed(r) }
	s.pending = append(s.pending, r)
	s.drive.submit(r.hostIO)
	return r
}

func blockContents(lba uint64, version uint32) []byte {
	stamp := binary.LittleEndian.AppendUint64(nil, uint64(version)*(1+lba<<32))
	return bytes.Repeat(stamp, blockBytes/len(stamp))
}

const poison = 0xdb

// completed updates the model. A write that failed may or may not have landed, until a read shows which.
func (s *simulation) completed(r *simRequest) {
	s.note("complete op %d, blocks %d+%d: %v", r.Op, r.LBA, r.Blocks, r.status)
	s.pending = without(s.pending, r)
	if r.status.IsPathError() || r.took > DefaultIOTimeout+tick {
		s.violated("the host saw %v after %v", r.status, r.took)
	}
	if r.status == nvme.Success {
		s.outcome.succeeded++
		for i := range uint64(r.Blocks) {
			lba, version := r.LBA+i, r.version
			if r.Op == bdev.OpRead {
				block := r.memory.Bytes[i*blockBytes:][:blockBytes]
				version = binary.LittleEndian.Uint32(block)
				if !slices.Contains(s.possible[lba], version) || !bytes.Equal(block, blockContents(lba, version)) {
					s.violated("block %d read as version %d, not one of %v", lba, version, s.possible[lba])
				}
			}
			s.possible[lba] = []uint32{version}
		}
	}
	for i := range r.memory.Bytes {
		r.memory.Bytes[i] = poison
	}
	s.finished = append(s.finished, r.hostIO)
}

func seeds(count int) (first, end int) {
	switch {
	case *onlySeed >= 0:
		return *onlySeed, *onlySeed + 1
	case testing.Short():
		return 0, max(count/50, 1)
	default:
		return 0, count
	}
}

func checkSeeds(t *testing.T, count int, newDriver driverMaker) {
	var total outcome
	first, end := seeds(count)
	seed := first
	defer func() {
		if t.Failed() {
			t.Logf("replay with: go test ./bdev/remote -v -run '^%s$' -seed %d", t.Name(), seed)
		}
	}()
	for ; seed < end; seed++ {
		result := runSeed(t, seed, newDriver, Settings{})
		if result.violation != "" {
			t.Fatal(result.violation)
		}
		total.succeeded += result.succeeded
		total.FencedWrites += result.FencedWrites
		total.DigestErrors += result.DigestErrors
		total.Retries += result.Retries
	}
	t.Logf("%d seeds: %d requests succeeded, %d retries, %d fenced writes, %d bad digests",
		end-first, total.succeeded, total.Retries, total.FencedWrites, total.DigestErrors)
	if total.succeeded < (end-first)*simRequests/2 || total.FencedWrites == 0 || total.DigestErrors == 0 {
		t.Fatal("the simulation exercised too little")
	}
}

func TestSimulation(t *testing.T) { checkSeeds(t, *seedCount, inline) }

func TestSimulationWithAsynchronousDriver(t *testing.T) {
	checkSeeds(t, *seedCount/3, pollertest.SteppedDriver)
}

func TestSimulationFailsWithoutFencing(t *testing.T) {
	for seed := range 100 {
		// The parting write of every run would be too easy a catch.
		if found := runSeed(t, seed, inline, Settings{FenceTime: time.Nanosecond}).violation; strings.HasPrefix(found, "block") {
			t.Logf("seed %d: %s", seed, found)
			return
		}
	}
	t.Fatal("no read went wrong with fencing off, so the simulation does not test it")
}

func TestSimulationReplaysFromItsSeed(t *testing.T) {
	for seed, end := seeds(*seedCount / 50); seed < end; seed++ {
		if first, second := runSeed(t, seed, inline, Settings{}), runSeed(t, seed, inline, Settings{}); first != second {
			t.Errorf("seed %d gave %+v and then %+v", seed, first, second)
		}
	}
}
