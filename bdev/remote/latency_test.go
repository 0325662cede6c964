package remote

import (
	"testing"
	"time"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
	"github.com/npid-project/npid/tcp"
)

func (p *simPort) answersAfter(delay time.Duration) {
	p.intercept = func(c *simCommand) { c.delay = delay }
}

// readInTurn runs reads one after another, however long they take, and returns how many the port got.
func (d *drive) readInTurn(reads int, p *simPort) int {
	p.io = nil
	for range reads {
		d.expect(d.start(read(0, 1)), nvme.Success, 0, time.Second)
	}
	return len(p.io)
}

func attachWithPolicy(w *world, policy Policy) (d *drive, a, b *simPort) {
	a, b = w.newPort(), w.newPort()
	spec := directSpec(a, b)
	spec.Policy, spec.IOTimeout = policy, DefaultIOTimeout
	return w.attach(spec), a, b
}

func TestSlowPathIsNamedBesideAFastOne(t *testing.T) {
	for policy, wantFast := range map[Policy]uint64{Failover: 0, RoundRobin: 4} {
		simulate(t, func(t *testing.T, w *world) {
			d, a, _ := attachWithPolicy(w, policy)
			a.answersAfter(200 * time.Millisecond)
			d.readInTurn(8, a)
			w.run(2 * shareDelay)
			paths := d.Status().Paths
			slow, fast := paths[0].Traffic, paths[1].Traffic
			if !slow.Slow || !slow.InUse || slow.Commands != 8-wantFast || slow.Bytes != slow.Commands*blockBytes ||
				slow.Latency < 200*time.Millisecond || slow.Latency > 200*time.Millisecond+2*tick || d.SlowPaths()[a.address] != slow.Latency {
				t.Errorf("%v: the slow path has %+v", policy, slow)
			}
			if fast.Slow || fast.Commands != wantFast || fast.InUse != (wantFast > 0) {
				t.Errorf("%v: the fast path has %+v", policy, fast)
			}
			w.run(inUseTime)
			if d.Status().Paths[0].Traffic.InUse {
				t.Error("an idle path is in use")
			}
		})
	}
}

func TestPathsThatAreEquallySlowGetNoWarning(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		d, a, b := attachWithPolicy(w, RoundRobin)
		a.answersAfter(200 * time.Millisecond)
		b.answersAfter(200 * time.Millisecond)
		d.readInTurn(8, a)
		w.run(2 * shareDelay)
		if slow := d.SlowPaths(); slow != nil {
			t.Errorf("slow paths: %v", slow)
		}
	})
}

func TestLeastLatencyLeavesASlowPathAndComesBack(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		d, a, b := attachWithPolicy(w, LeastLatency)
		a.answersAfter(200 * time.Millisecond)
		b.answersAfter(2 * time.Millisecond)
		if got := d.readInTurn(probeCommands+10, a); got != 1 {
			t.Fatalf("the slow path got %d reads", got)
		}
		a.answersAfter(0)
		w.run(probeTime)
		if got := d.readInTurn(10, a); got != 10 {
			t.Errorf("the path that is now the faster got %d reads of 10", got)
		}
	})
}

func TestLeastLatencyLeavesAHungPathThatAnswersKeepAlives(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		d, a, _ := attachWithPolicy(w, LeastLatency)
		if got := d.readInTurn(10, a); got != 10 {
			t.Fatalf("the first path got %d reads of 10", got)
		}
		a.answersAfter(20 * time.Second)
		hung := d.start(read(0, 1))
		w.run(4 * assumedLatency)
		for range 3 {
			if got := d.readInTurn(probeCommands, a); got != 0 {
				t.Fatalf("the hung path got %d more reads", got)
			}
			w.run(probeTime)
		}
		path := d.Status().Paths[0]
		if path.State != PathLive || path.Reconnects != 0 || !path.Traffic.Slow || path.Traffic.InFlight != 1 || path.Traffic.Latency < 14*time.Second {
			t.Errorf("the hung path is %+v", path)
		}
		d.expect(hung, nvme.Success, 20*time.Second, 21*time.Second)
	})
}

func TestStatusGivesWhatWasNegotiated(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		if got := w.attach(directSpec(w.newPort())).Status().Paths[0].Negotiated; got != (Negotiated{HeaderDigest: true, DataDigest: true}) {
			t.Errorf("negotiated %+v", got)
		}
	})
}

// BenchmarkMeter is what measuring its path adds to a command.
func BenchmarkMeter(b *testing.B) {
	p, err := poller.New(poller.Config{Driver: accel.Inline()})
	if err != nil {
		b.Fatal(err)
	}
	defer p.Close()
	m, command := newMeters([]*pollGroup{{poller: p}})[0], &tcp.Command{NVMe: nvme.Command{Opcode: nvme.OpRead}}
	b.ReportAllocs()
	for b.Loop() {
		m.sent(command)
		m.ended(command, true)
	}
}
