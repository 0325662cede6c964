package remote

import (
	"errors"
	"testing"
	"time"

	"github.com/npid-project/npid/nvme"
)

// spread runs reads one after another, and returns how many each port got.
func (d *drive) spread(reads int, ports ...*simPort) (counts [3]int) {
	for _, p := range ports {
		p.io = nil
	}
	for range reads {
		d.atOnce(read(0, 1))
	}
	for i, p := range ports {
		counts[i] = len(p.io)
	}
	return counts
}

func (d *drive) wantSpread(want [3]int, ports ...*simPort) {
	d.world.t.Helper()
	d.world.settle()
	if got := d.spread(want[0]+want[1]+want[2], ports...); got != want {
		d.world.t.Fatalf("reads went %v, want %v", got, want)
	}
}

func anaPorts(w *world, states ...ANAState) (ports []*simPort) {
	for _, state := range states {
		p := w.newPort()
		p.ana = state
		ports = append(ports, p)
	}
	return ports
}

func TestFailoverStaysOnAWorkingPath(t *testing.T) {
	simulate(t, func(_ *testing.T, w *world) {
		a, b := w.newPort(), w.newPort()
		d := w.attach(directSpec(a, b))
		d.wantSpread([3]int{4, 0}, a, b)
		w.cut(a)
		w.run(time.Second)
		d.awaitState(Online, 0)
		d.wantSpread([3]int{0, 4}, a, b)
	})
}

func TestRoundRobinUsesTheBestPathsEvenly(t *testing.T) {
	simulate(t, func(_ *testing.T, w *world) {
		ports := anaPorts(w, ANAOptimized, ANANonOptimized, ANAOptimized)
		spec := directSpec(ports...)
		spec.Policy = RoundRobin
		d := w.attach(spec)
		d.wantSpread([3]int{3, 0, 3}, ports...)
		ports[0].setANA(ANANonOptimized)
		ports[2].setANA(ANAInaccessible)
		d.wantSpread([3]int{3, 3, 0}, ports...)
		ports[2].setANA(ANAOptimized)
		d.wantSpread([3]int{0, 0, 6}, ports...)
	})
}

func TestLeastQueueDepthAvoidsABusyPath(t *testing.T) {
	simulate(t, func(_ *testing.T, w *world) {
		a, b := w.newPort(), w.newPort()
		spec := directSpec(a, b)
		spec.Policy = LeastQueueDepth
		d := w.attach(spec)
		a.once(nvme.OpRead, landsAfter(3*time.Second))
		d.start(read(0, 1))
		d.start(read(0, 1))
		d.wantSpread([3]int{0, 6}, a, b)
	})
}

func TestANAErrorTakesThePathOutBeforeAnyEvent(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		ports := anaPorts(w, ANAOptimized, ANANonOptimized)
		d := w.attach(directSpec(ports...))
		ports[0].ana = ANAInaccessible
		d.atOnce(write(0, 1, 'a'))
		d.wantSpread([3]int{0, 4}, ports...)
		if status := d.Status(); status.Paths[0].ANA != ANAInaccessible || status.FencedWrites != 0 {
			t.Errorf("status is %+v", status)
		}
	})
}

func TestANALogThatContradictsTheErrorsCausesNoStorm(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := anaPorts(w, ANAOptimized)[0]
		d := w.attach(directSpec(p))
		p.ana, p.anaLogState = ANAInaccessible, ANAOptimized
		waiting := d.start(read(0, 1))
		w.run(time.Second)
		if len(p.io) > int(time.Second/revalidateInterval)+2 {
			t.Errorf("%d attempts in a second", len(p.io))
		}
		p.ana = ANAOptimized
		d.expect(waiting, nvme.Success, time.Second, time.Second+slack)
	})
}

func TestANATransitionHoldsIOAndIsBounded(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := anaPorts(w, ANAOptimized)[0]
		d := w.attach(directSpec(p))
		p.setANA(ANAChange)
		w.settle()
		waiting := d.start(read(0, 1))
		w.run(2 * time.Second)
		if status := d.Status(); len(p.io) != 0 || status.State != Offline || !errors.Is(status.Err, ErrUnreachable) {
			t.Errorf("%d commands were sent, status %+v", len(p.io), status)
		}
		p.ana = ANAOptimized // with no event
		d.expect(waiting, nvme.Success, 2*time.Second, 2*time.Second+changeInterval+slack)

		p.setANA(ANAChange)
		start := time.Now()
		w.await("a new controller", 6*time.Second, func() bool { return len(p.controllers) == 2 })
		if took := time.Since(start); took < 4*time.Second {
			t.Errorf("the controller was given only %v of its ANATT", took)
		}
	})
}

func TestANALogIsSizedByRealCounts(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := anaPorts(w, ANAOptimized)[0] // It claims room for four thousand million namespaces.
		p.identify = func(id *nvme.IdentifyController) { id.MDTS = 1 }
		for nsid := range 1100 {
			w.subsystem.namespaces[uint32(nsid+2)] = &simNamespace{}
		}
		w.attach(directSpec(p)).atOnce(read(0, 1))
		total := 0
		for _, command := range p.admin {
			if command.Opcode == nvme.AdminGetLogPage && uint8(command.CDW10) == nvme.LogANA {
				total += int(command.SGL().Length)
			}
		}
		if total == 0 || total > 64<<10 {
			t.Errorf("%d bytes of ANA log were read", total)
		}
	})
}

func TestParseANALog(t *testing.T) {
	wire := appendANAGroup([]byte{8: 3, anaHeaderBytes - 1: 0}, 1, ANAOptimized, []uint32{7})
	wire = appendANAGroup(appendANAGroup(wire, 2, ANAChange, nil), 3, 9, []uint32{8})
	log, err := parseANALog(wire)
	if err != nil {
		t.Fatal(err)
	}
	for ns, want := range map[namespace]ANAState{
		{nsid: 7, anaGroup: 2}: ANAOptimized, // It has moved.
		{nsid: 9, anaGroup: 2}: ANAChange,
		{nsid: 8, anaGroup: 3}: ANAInaccessible,
		{nsid: 9, anaGroup: 4}: ANAInaccessible,
	} {
		if got := log.stateOf(&ns); got != want {
			t.Errorf("%+v is %v, want %v", ns, got, want)
		}
	}
	for size := range wire {
		if _, err := parseANALog(wire[:size]); !errors.Is(err, errANALogCut) {
			t.Fatalf("%d bytes gave %v", size, err)
		}
	}
}

func FuzzANALog(f *testing.F) {
	f.Add(appendANAGroup([]byte{8: 1, anaHeaderBytes - 1: 0}, 1, ANANonOptimized, []uint32{1, 2}))
	f.Add([]byte{8: 0xff, 0xff, 20: 0xff, 0xff, 0xff, 0xff, 63: 0})
	f.Fuzz(func(t *testing.T, wire []byte) {
		log, err := parseANALog(wire)
		if err != nil {
			return
		}
		if anaHeaderBytes+len(log.groups)*anaGroupBytes+len(log.namespaces)*nsidBytes > len(wire) {
			t.Fatal("the log holds more than its bytes")
		}
		for nsid := range log.namespaces {
			if state := log.stateOf(&namespace{nsid: nsid}); state.String() == "unknown" {
				t.Fatalf("state %d", state)
			}
		}
	})
}
