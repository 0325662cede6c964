// Package acceltest is the conformance suite for accel drivers.
//
//	func TestConformance(t *testing.T) { acceltest.Run(t, mydriver.New()) }
//
// It reaches the driver through an accel.Channel, so a PartialDriver is tested
// together with its software fallback. Results are held to golang.org/x/crypto/xts
// and hash/crc32, and compressed blocks to npid's own, byte for byte. All random choices are seeded.
package acceltest

import (
	"bytes"
	"errors"
	"os"
	"slices"
	"sync"
	"testing"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/internal/faulttest"
)

// Run checks that driver keeps the contract of accel.Driver. Add -race to check its synchronisation too.
func Run(t *testing.T, driver accel.Driver) {
	for _, c := range []struct {
		name string
		test func(*rig)
	}{
		{"EveryChainAndCut", testEveryChainAndCut},
		{"Slices", testSlices},
		{"BadDigest", testBadDigest},
		{"DamagedBlock", testDamagedBlock},
		{"Unmapped", testUnmapped},
		{"MemoryFault", testMemoryFault},
		{"ManyInFlight", testManyInFlight},
		{"Drain", testDrain},
		{"CallbacksReenter", testCallbacksReenter},
		{"Close", testClose},
		{"Switch", testSwitch},
		{"ChannelsInParallel", testChannelsInParallel},
		{"NoAllocation", testNoAllocation},
	} {
		t.Run(c.name, func(t *testing.T) { c.test(newRig(t, driver, 0)) })
	}
}

var (
	write = shape{copies: true, cipher: accel.OpEncrypt, digests: true}
	read  = shape{copies: true, cipher: accel.OpDecrypt, digests: true, reversed: true}

	compressedWrite = shape{copies: true, compresses: true, cipher: accel.OpEncrypt, digests: true}
	compressedRead  = shape{copies: true, compresses: true, cipher: accel.OpDecrypt, digests: true, reversed: true}
)

func testEveryChainAndCut(r *rig) {
	for _, s := range everyShape() {
		for range 6 {
			r.run(r.newJob(s, r.randomSize(s)))
		}
	}
	r.run(r.newJob(write, accel.MaxBufferBytes), r.newJob(read, accel.MaxBufferBytes))
}

// A device runs a sequence in chunks, and runs a chunk again after a failure.
func testSlices(r *rig) {
	for _, s := range []shape{write, read, compressedWrite, compressedRead} {
		j := r.newJob(s, 8*accel.MaxBlockBytes)
		var whole accel.Sequence
		j.appendUpperSteps(&whole, r.channel)
		var chunks []*job
		for _, cut := range [][2]int{{5, 8}, {0, 1}, {1, 5}, {1, 5}} {
			from, to := cut[0]*accel.MaxBlockBytes, cut[1]*accel.MaxBlockBytes
			chunk := new(job)
			chunk.sequence.BeginSlice(&whole, from, to-from)
			if s.reversed {
				chunk.sequence.Reverse()
			}
			chunk.sequence.Bind(j.buffer[from:to])
			r.finish(chunk)
			r.await(chunk)
			chunks = append(chunks, chunk)
		}
		if slices.ContainsFunc(chunks, func(p *job) bool { return p.err != nil }) || !j.memoryIsRight() {
			r.Errorf("%+v in slices failed, or differs from the whole", s)
		}
	}
}

func testBadDigest(r *rig) {
	for _, s := range []shape{write, read, compressedRead, {digests: true}, {copies: true, digests: true, reversed: true}} {
		j := r.newJob(s, 16<<10)
		j.checks, j.wantCRC = true, j.wantCRC^1
		before := bytes.Clone(j.host.memory)
		r.fail(j, accel.ErrDigest)
		if !bytes.Equal(j.host.memory, before) {
			r.Errorf("%+v: data with a bad digest reached the region", s)
		}
	}
}

func testUnmapped(r *rig) {
	for _, s := range everyShape() {
		if !s.copies {
			continue
		}
		for _, corrupt := range []func(*job){
			func(j *job) { j.region = accel.Region{} },
			func(j *job) { j.region.Extents[len(j.region.Extents)-1].Length-- },
			func(j *job) { j.region.Extents[len(j.region.Extents)/2].Address = 1 << 63 },
			func(j *job) { j.region = accel.Region{Bytes: make([]byte, len(j.buffer)-1)} },
			func(j *job) { j.host.readable, j.host.writable = s.reversed, !s.reversed },
		} {
			j := r.newJob(s, 8<<10)
			j.region = j.scattered
			corrupt(j)
			r.fail(j, accel.ErrUnmapped)
			if s.cipher == accel.OpEncrypt && !s.reversed && holdsAnyOf(j.buffer, j.input) {
				r.Errorf("%+v left plaintext in the bound buffer", s)
			}
		}
	}
}

func holdsAnyOf(buffer, secret []byte) bool {
	for at := 0; at < len(secret); at += 16 {
		if part := secret[at : at+16]; bytes.Equal(buffer[at:at+16], part) && !isZero(part) {
			return true
		}
	}
	return false
}

func testMemoryFault(r *rig) {
	page := os.Getpagesize()
	memory := faulttest.Map(r, 2*page)
	memory.Truncate(r, page)
	for _, s := range []shape{write, read, compressedWrite, compressedRead, {copies: true}, {copies: true, reversed: true}} {
		for _, start := range []int{0, page - 100} { // The second cuts a block at the fault.
			j := r.newJob(s, 2*page)
			h := &host{memory: memory.Bytes, readable: true, writable: true}
			j.region = accel.Region{Space: h, Extents: []accel.Extent{
				{Address: uint64(start), Length: page - start}, {Address: uint64(page), Length: page}, {Length: start},
			}}
			r.fail(j, accel.ErrFault)
			if h.faults.Load() == 0 {
				r.Errorf("%+v: the space was not told of its fault", s)
			}
		}
	}
}

// fail runs j, which must fail with want, between two jobs that must not.
func (r *rig) fail(j *job, want error) {
	r.Helper()
	before, after := r.newJob(write, 4096), r.newJob(read, 4096)
	r.start(before, j, after)
	r.await(j)
	r.verify(before, after)
	if !errors.Is(j.err, want) {
		r.Errorf("%+v gave %v, want %v", j.shape, j.err, want)
	}
}

func testManyInFlight(r *rig) {
	r.run(r.newJobs(700, 512)...)
}

func testDrain(r *rig) {
	r.channel.Drain()
	jobs := append(r.newJobs(8, 32<<10), r.newJobs(1000, 512)...)
	r.start(jobs...)
	callbacks := r.callbacks
	r.channel.Drain()
	if r.callbacks != callbacks {
		r.Error("Drain ran a callback")
	}
	for _, j := range slices.Backward(jobs) {
		if !j.memoryIsRight() {
			r.Fatalf("%+v had not run when Drain returned", j.shape)
		}
		j.region, j.host.readable, j.host.writable = accel.Region{}, false, false
	}
	r.verify(jobs...)
	r.run(r.newJobs(4, 4096)...)
}

func testCallbacksReenter(r *rig) {
	firsts, seconds := r.newJobs(40, 4096), r.newJobs(40, 4096)
	for i, j := range firsts {
		j.then = func() {
			r.start(seconds[i])
			if i%3 == 0 {
				r.channel.Drain()
			}
		}
	}
	r.run(firsts...)
	r.verify(seconds...)
}

func testClose(r *rig) {
	jobs := r.newJobs(50, 4096)
	r.start(jobs...)
	r.channel.Close()
	if r.callbacks != len(jobs) {
		r.Fatalf("Close completed %d sequences of %d", r.callbacks, len(jobs))
	}
	r.verify(jobs...)
}

func testSwitch(r *rig) {
	var jobs []*job
	for i := range 20 {
		batch := append(r.newJobs(4, 512), r.newJobs(4, 4096)...)
		r.start(batch...)
		jobs = append(jobs, batch...)
		if err := r.channel.Switch([]accel.Driver{accel.Inline(), r.driver, r.driver}[i%3], i%2*4096); err != nil {
			r.Fatal(err)
		}
	}
	r.verify(jobs...)
}

func testChannelsInParallel(r *rig) {
	var group sync.WaitGroup
	for seed := range uint64(3) {
		other := newRig(r.T, r.driver, 1+seed)
		group.Go(func() {
			for range 10 {
				other.run(other.newJobs(8, 4096)...)
			}
		})
	}
	group.Wait()
}

func testNoAllocation(r *rig) {
	if raceDetector {
		r.Skip("the race detector makes sync.Pool drop what the portable cipher puts back")
	}
	jobs := []*job{r.newJob(write, 4096), r.newJob(read, 4096), r.newJob(compressedWrite, 32<<10), r.newJob(compressedRead, 32<<10)}
	allocations := testing.AllocsPerRun(200, func() {
		r.start(jobs...)
		r.await(jobs...)
	})
	if allocations >= 1 {
		r.Errorf("writes and reads allocate %v times", allocations)
	}
	r.verify(jobs...)
}
