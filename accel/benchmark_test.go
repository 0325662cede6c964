package accel_test

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/accel/lookaside"
)

// These benchmarks run the accel side of the data path alone. A host's memory
// is scattered pages, and one copy to or from "wire" stands for the socket.

const pageBytes = 4096

type workload struct {
	reads bool
	size  int
	depth int
}

func (w workload) String() string {
	return fmt.Sprintf("%s/%d/depth%d", map[bool]string{false: "write", true: "read"}[w.reads], w.size, w.depth)
}

// bench is a channel with as many requests as the workload is deep.
type bench struct {
	workload
	channel  *accel.Channel
	cipher   *accel.Cipher
	wire     []byte
	requests []*request
	check    func(error)
}

type request struct {
	region, staged, enciphered accel.Region
	sequence                   accel.Sequence
}

func newBench(b *testing.B, driver accel.Driver, w workload) *bench {
	t := &bench{workload: w, channel: newChannel(b, driver, 1<<30), cipher: newCipher(b), wire: bytes.Repeat([]byte{1}, w.size)}
	t.check = func(err error) {
		if err != nil {
			b.Fatal(err)
		}
	}
	host := &flatSpace{memory: bytes.Repeat([]byte{2}, w.depth*w.size)}
	pages := rand.New(rand.NewPCG(1, 2)).Perm(len(host.memory) / pageBytes)
	for range w.depth {
		r := &request{region: accel.Region{Space: host}}
		for range w.size / pageBytes {
			r.region.Extents = append(r.region.Extents, accel.Extent{Address: uint64(pages[0] * pageBytes), Length: pageBytes})
			pages = pages[1:]
		}
		t.requests = append(t.requests, r)
	}
	b.SetBytes(int64(w.size))
	return t
}

func processTime() time.Duration {
	var usage unix.Rusage
	_ = unix.Getrusage(unix.RUSAGE_SELF, &usage) // These arguments cannot fail.
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

func (t *bench) bytesMoved() (moved uint64) {
	for _, stats := range t.channel.Stats() {
		moved += stats.BytesMoved
	}
	return moved
}

// measure times run, which does b.N I/Os.
func (t *bench) measure(b *testing.B, run func()) {
	moved := t.bytesMoved()
	b.ResetTimer()
	start := processTime()
	run()
	b.ReportMetric(float64(processTime()-start)/float64(b.N), "cpu-ns/op")
	b.ReportMetric(float64(t.bytesMoved()-moved)/float64(b.N), "moved-B/op")
	b.ReportMetric(float64(t.channel.Pool().Stats().PeakBytes), "peak-buffer-B")
}

func (t *bench) appendCipher(s *accel.Sequence) {
	if t.reads {
		s.AppendDecrypt(t.cipher)
	} else {
		s.AppendEncrypt(t.cipher)
	}
}

func (t *bench) finish(s *accel.Sequence, buffer []byte, done func(error)) {
	if t.reads {
		s.Reverse()
	}
	s.Bind(buffer)
	s.Finish(done)
}

// submitChained collects the upper layers' steps. It takes no buffer.
func (t *bench) submitChained(r *request) {
	r.sequence.Begin(t.channel, t.size)
	r.sequence.AppendCopy(&r.region)
	t.appendCipher(&r.sequence)
}

// runChained is the transport's turn: a read's data has come, or a write can be sent.
func (t *bench) runChained(r *request, done func(error)) {
	r.enciphered.Bytes = t.channel.Pool().Get(t.size)
	if t.reads {
		copy(r.enciphered.Bytes, t.wire)
	}
	r.sequence.AppendCRC32C()
	t.finish(&r.sequence, r.enciphered.Bytes, done)
}

func (t *bench) releaseChained(r *request) {
	if !t.reads {
		copy(t.wire, r.enciphered.Bytes)
	}
	t.channel.Pool().Put(r.enciphered.Bytes)
}

// submitLayered is the baseline: each layer takes its own buffer now, and runs its own step.
func (t *bench) submitLayered(r *request) {
	r.staged.Bytes, r.enciphered.Bytes = t.channel.Pool().Get(t.size), t.channel.Pool().Get(t.size)
	if !t.reads {
		t.copyStep(r)
		t.cipherStep(r)
	}
}

func (t *bench) runLayered(r *request) {
	if t.reads {
		copy(r.enciphered.Bytes, t.wire)
		t.digestStep(r)
		t.cipherStep(r)
		t.copyStep(r)
	} else {
		t.digestStep(r)
		copy(t.wire, r.enciphered.Bytes)
	}
	t.channel.Pool().Put(r.enciphered.Bytes)
	t.channel.Pool().Put(r.staged.Bytes)
}

func (t *bench) copyStep(r *request) {
	r.sequence.Begin(t.channel, t.size)
	r.sequence.AppendCopy(&r.region)
	t.finish(&r.sequence, r.staged.Bytes, t.check)
}

func (t *bench) cipherStep(r *request) {
	r.sequence.Begin(t.channel, t.size)
	r.sequence.AppendCopy(&r.staged) // The driver drops it: this names the cipher's other buffer.
	t.appendCipher(&r.sequence)
	t.finish(&r.sequence, r.enciphered.Bytes, t.check)
}

func (t *bench) digestStep(r *request) {
	r.sequence.Begin(t.channel, t.size)
	r.sequence.AppendCRC32C()
	t.finish(&r.sequence, r.enciphered.Bytes, t.check)
}

// inBatches submits a whole queue, as one doorbell does, before the target answers any of it.
func (t *bench) inBatches(count int, submit, run func(*request)) {
	for ; count > 0; count -= t.depth {
		batch := t.requests[:min(count, t.depth)]
		for _, r := range batch {
			submit(r)
		}
		for _, r := range batch {
			run(r)
		}
	}
}

// BenchmarkChaining compares one sequence per I/O with one per layer. The last workload is reads waiting on a slow target.
func BenchmarkChaining(b *testing.B) {
	for _, w := range []workload{{false, 4096, 128}, {true, 4096, 128}, {false, 128 << 10, 16}, {true, 128 << 10, 16}, {true, 128 << 10, 1024}} {
		b.Run(w.String()+"/chained", func(b *testing.B) {
			t := newBench(b, accel.Inline(), w)
			t.measure(b, func() {
				t.inBatches(b.N, t.submitChained, func(r *request) {
					t.runChained(r, t.check)
					t.releaseChained(r)
				})
			})
		})
		b.Run(w.String()+"/layered", func(b *testing.B) {
			t := newBench(b, accel.Inline(), w)
			t.inBatches(w.depth, t.submitLayered, t.runLayered) // Grow the pool before the clock starts.
			t.measure(b, func() { t.inBatches(b.N, t.submitLayered, t.runLayered) })
		})
	}
}

// BenchmarkDrivers compares the drivers, lookaside with one worker. poller-ns/op
// is the time of the turns that found work: what the I/O costs the poller's core.
func BenchmarkDrivers(b *testing.B) {
	engine, err := lookaside.New(lookaside.Config{})
	if err != nil {
		b.Fatal(err)
	}
	defer engine.Close()
	for _, reads := range []bool{false, true} {
		for _, size := range []int{4096, 32 << 10, 128 << 10} {
			for _, depth := range []int{1, 16} {
				for _, driver := range []accel.Driver{accel.Inline(), engine} {
					w := workload{reads, size, depth}
					b.Run(w.String()+"/"+driver.Name(), func(b *testing.B) { benchmarkDriver(b, newBench(b, driver, w)) })
				}
			}
		}
	}
}

func benchmarkDriver(b *testing.B, t *bench) {
	var idle []func()
	completed := 0
	for _, r := range t.requests {
		var start func()
		done := func(err error) {
			t.check(err)
			t.releaseChained(r)
			idle = append(idle, start)
			completed++
		}
		start = func() {
			t.submitChained(r)
			t.runChained(r, done)
		}
		idle = append(idle, start)
	}
	var busy time.Duration
	t.measure(b, func() {
		origin, before := time.Now(), time.Duration(0)
		for started := 0; completed < b.N; {
			work := t.channel.Poll()
			for ; len(idle) > 0 && started < b.N && work <= t.depth; started, work = started+1, work+1 {
				start := idle[0]
				idle = idle[:copy(idle, idle[1:])]
				start()
			}
			now := time.Since(origin)
			if work > 0 {
				busy += now - before
			}
			before = now
		}
	})
	b.ReportMetric(float64(busy)/float64(b.N), "poller-ns/op")
}
