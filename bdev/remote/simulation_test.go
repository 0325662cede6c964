package remote

import (
	"bytes"
	"flag"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/internal/pollertest"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/tcp"
)

var (
	onlySeed  = flag.Int("seed", -1, "run only this seed of the simulation, and log its events")
	seedCount = flag.Int("seeds", 300, "how many seeds of the simulation to run")
)

const (
	simRequests = 150
	simBlocks   = 128 // few, so that requests keep meeting
	simTenants  = 3
	simDepth    = 8 // of each tenant
)

// protection is something that a run can do without, to show that the simulation notices.
type protection string

const (
	nothing      protection = ""
	fenceWait    protection = "the fence time"
	replayFences protection = "fences on replayed writes"
	storedFences protection = "fences that outlive the process"
	flushes      protection = "flushes after durable writes"
	patience     protection = "keeping a connection whose command is slow"
	shares       protection = "each volume's share of a connection"
)

// simulation is one seed's run: tenants that share connections to one subsystem. In a stormy run, paths and the
// process fail in every way that they can. In a calm one, the only faults are those of the first tenant's neighbours.
type simulation struct {
	*world
	ports    []*simPort
	tenants  []*tenant
	stormy   bool
	off      protection
	finished []*hostIO // whose memory nothing may touch any more

	outcome outcome
}

// outcome is what a run found.
type outcome struct {
	violation        string
	trace            uint32 // a digest of every event
	succeeded        int
	swapped, doubted int // Compare and Writes that succeeded, and those of unknown fate
	Counters
}

func runSeed(t *testing.T, seed int, newDriver driverMaker, off protection) (result outcome) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1)) // The fabric's goroutines then run only while the world waits.
	simulateWith(t, newDriver, func(_ *testing.T, w *world) {
		w.random = rand.New(rand.NewPCG(uint64(seed), 0))
		s := &simulation{world: w, stormy: seed%4 != 3, off: off}
		s.setUp(seed%5 == 4)
		s.play()
		s.finish()
		result = s.outcome
	})
	return result
}

func (s *simulation) setUp(oneQueueEach bool) {
	if s.off == fenceWait {
		s.settings.FenceTime = time.Nanosecond
	}
	withANA := s.random.IntN(2) == 0
	for range 1 + s.random.IntN(3) {
		p := s.newPort()
		mdts, capsule, ops := uint8(s.random.IntN(3)), uint32(s.random.IntN(3))*4096, uint16(s.random.IntN(2))
		p.identify = func(id *nvme.IdentifyController) {
			id.MDTS, id.IOCCSZ = mdts, (nvme.CommandBytes+capsule)/16
			id.ONCS &^= ops * nvme.ONCSWriteZeroes
			if s.off == flushes { // npid sends none to a target that denies having a cache.
				id.VWC = 0
			}
		}
		if p.intercept = s.chooseFate; withANA {
			p.ana = ANAOptimized
		}
		if oneQueueEach {
			p.maxQueues = 1
		}
		s.ports = append(s.ports, p)
	}
	for number := 2; number <= simTenants; number++ {
		s.subsystem.namespaces[uint32(number)] = newSimNamespace(number)
	}
	for range simTenants {
		s.addTenant()
	}
	s.tenants[0].mustProgress = !s.stormy
	if s.off == shares {
		s.poolShares()
	}
}

// poolShares puts every tenant's commands in one queue for each connection.
func (s *simulation) poolShares() {
	s.settle()
	pooled := map[*session][]*tcp.Share{}
	for _, n := range s.tenants {
		for _, r := range *n.drive.routes.Load() {
			if pooled[r.session] == nil {
				pooled[r.session] = r.shares
			}
			r.shares = pooled[r.session]
		}
	}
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

func (s *simulation) play() {
	for range simRequests {
		n := s.tenants[max(s.random.IntN(simTenants+2)-2, 0)] // Mostly the first, so that its requests meet.
		s.await("a request", 3*DefaultIOTimeout, func() bool { return len(n.requests) < simDepth })
		n.request()
		switch roll := s.random.IntN(100); {
		case roll < 2:
			tenantFaults[s.random.IntN(len(tenantFaults))](s.tenants[1+s.random.IntN(simTenants-1)])
		case roll < 8 && len(n.requests) > 0 && !n.mustProgress:
			victim := n.requests[s.random.IntN(len(n.requests))]
			if s.settle(); !victim.done {
				n.drive.cancel(victim.hostIO)
			}
		case !s.stormy:
		case roll < 14:
			pathFaults[s.random.IntN(len(pathFaults))](s)
		case roll == 14:
			s.crash()
		}
		s.run(s.upTo(30 * time.Millisecond))
	}
	for _, n := range s.tenants {
		s.await("the last requests", 3*DefaultIOTimeout, func() bool { return len(n.requests) == 0 })
	}
}

// finish lets the target recover, reads every disk, and checks that nothing lands after Close.
func (s *simulation) finish() {
	for _, p := range s.ports {
		p.intercept = nil
	}
	s.await("the faults to end", 2*time.Minute, func() bool { return len(s.agenda) == 0 })
	for _, n := range s.tenants {
		n.mustProgress = false
		n.endFlood()
		if last := n.issue(bdev.OpRead, 0, simBlocks, 0); !s.runUntil(DefaultIOTimeout, func() bool { return last.done }) || last.status != nvme.Success {
			s.violated("the volume did not recover: %v, %+v", last.status, n.drive.Status())
		}
	}
	for _, p := range s.ports {
		p.intercept = func(c *simCommand) { c.delay = 3 * time.Second }
	}
	parting := s.tenants[0].issue(bdev.OpWrite, 0, 1, 0)
	s.settle()
	s.tenants[0].drive.cancel(parting.hostIO)
	s.cut(s.ports[0])
	for _, n := range s.tenants {
		n.count()
		n.drive.close()
	}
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
		result := runSeed(t, seed, newDriver, nothing)
		if result.violation != "" {
			t.Fatal(result.violation)
		}
		total.succeeded += result.succeeded
		total.swapped, total.doubted = total.swapped+result.swapped, total.doubted+result.doubted
		total.FencedWrites += result.FencedWrites
		total.DigestErrors += result.DigestErrors
		total.Retries += result.Retries
	}
	t.Logf("%d seeds: %d requests succeeded, %d retries, %d fenced writes, %d bad digests",
		end-first, total.succeeded, total.Retries, total.FencedWrites, total.DigestErrors)
	t.Logf("%d fused pairs succeeded, and %d had an unknown fate", total.swapped, total.doubted)
	if total.succeeded < (end-first)*simRequests/2 || total.swapped == 0 || total.FencedWrites == 0 || total.DigestErrors == 0 {
		t.Fatal("the simulation exercised too little")
	}
}

func TestSimulation(t *testing.T) { checkSeeds(t, *seedCount, inline) }

func TestSimulationWithAsynchronousDriver(t *testing.T) {
	checkSeeds(t, *seedCount/3, pollertest.SteppedDriver)
}

func TestSimulationFailsWithoutEachProtection(t *testing.T) {
	for off, symptom := range map[protection]string{
		fenceWait: "block", replayFences: "block", storedFences: "block", flushes: "block", patience: "block", shares: "progress",
	} {
		t.Run(string(off), func(t *testing.T) {
			for seed := range 1000 {
				// The parting write of every run would be too easy a catch.
				if found := runSeed(t, seed, inline, off).violation; strings.HasPrefix(found, symptom) {
					t.Logf("seed %d: %s", seed, found)
					return
				}
			}
			t.Fatal("nothing went wrong, so the simulation does not test it")
		})
	}
}

func TestSimulationReplaysFromItsSeed(t *testing.T) {
	for seed, end := seeds(*seedCount / 50); seed < end; seed++ {
		if first, second := runSeed(t, seed, inline, nothing), runSeed(t, seed, inline, nothing); first != second {
			t.Errorf("seed %d gave %+v and then %+v", seed, first, second)
		}
	}
}
