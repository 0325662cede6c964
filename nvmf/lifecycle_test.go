package nvmf_test

import (
	"errors"
	"reflect"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"unsafe"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/internal/pollertest"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvmf"
	"github.com/npid-project/npid/nvmf/internal/devicetest"
	"github.com/npid-project/npid/poller"
)

func TestSubsystemNames(t *testing.T) {
	for _, config := range []nvmf.SubsystemConfig{
		{},
		{NQN: "iqn.2026-01.test"},
		{NQN: "nqn.2026-01.test:a b"},
		{NQN: "nqn." + strings.Repeat("x", 220)},
		{NQN: testNQN, Serial: strings.Repeat("1", 21)},
		{NQN: testNQN, Model: "é"},
	} {
		if _, err := nvmf.NewSubsystem(config); err == nil {
			t.Errorf("%+v was accepted", config)
		}
	}
	serial := func(nqn string) string {
		s, err := nvmf.NewSubsystem(nvmf.SubsystemConfig{NQN: nqn})
		if err != nil {
			t.Fatal(err)
		}
		return s.Serial()
	}
	first := serial(testNQN)
	equal(t, "serial after a restart", serial(testNQN), first)
	equal(t, "serial is shared with another subsystem", serial(testNQN+"2") == first, false)
}

func TestNamespaceIdentifiersAreUniqueAndNotZero(t *testing.T) {
	g := newRig(t, 1, nvmf.ControllerConfig{})
	s, device := g.subsystem, g.devices[1]
	equal(t, "a repeated NSID is refused", errors.Is(s.AddNamespace(1, idOf(2), device), nvmf.ErrNamespaceExists), true)
	equal(t, "a repeated UUID is refused", errors.Is(s.AddNamespace(2, idOf(1), device), nvmf.ErrNamespaceExists), true)
	equal(t, "a zero UUID is refused", s.AddNamespace(2, [16]byte{}, device) != nil, true)
	equal(t, "NSID 0 is refused", s.AddNamespace(0, idOf(2), device) != nil, true)
	equal(t, "an absent NSID is not removed", errors.Is(s.RemoveNamespace(2), nvmf.ErrNoNamespace), true)
	g.whileTurning(s.Close)
	equal(t, "a closed subsystem refuses", errors.Is(s.AddNamespace(2, idOf(2), device), nvmf.ErrClosed), true)
}

func TestRemovalEndsStalledCommands(t *testing.T) {
	g := newRig(t, 2, nvmf.ControllerConfig{})
	g.change(1, func(info *bdev.Info) { info.WriteZeroes = false })
	g.devices[0].Stall()
	g.devices[1].Stall()
	stalled := []*exchange{g.io(deallocate(nvme.DSMRange{Blocks: 1})), g.io(blockCommand(nvme.OpWriteZeroes, 0, 1000), nil)}
	for range 6 {
		for _, opcode := range []uint8{nvme.OpRead, nvme.OpWrite, nvme.OpCompare, nvme.OpFlush} {
			stalled = append(stalled, g.io(blockCommand(opcode, 0, 1), dirty(blockBytes)))
		}
	}
	neighbour := g.io(nvme.Command{Opcode: nvme.OpFlush, NSID: 2}, nil)
	g.remove(1)
	for _, x := range stalled {
		g.expect(x, nvme.InvalidField)
	}
	equal(t, "open channels", g.devices[0].Channels(), 0)
	g.pending(neighbour)
}

func TestChannelsOutliveQueuesAndResets(t *testing.T) {
	g := newRig(t, 1, nvmf.ControllerConfig{})
	g.ok(g.io(flushAll, nil))
	g.queue.Close()
	g.controller.Reset()
	g.controller.Close()
	equal(t, "open channels", g.devices[0].Channels(), 1)
}

func TestShutdownWaitsForTheFlush(t *testing.T) {
	g := newRig(t, 1, nvmf.ControllerConfig{})
	var outcomes []nvme.Status
	done := func(status nvme.Status) { outcomes = append(outcomes, status) }
	g.writeUnflushed(1)
	g.devices[0].Stall()
	g.controller.Shutdown(done)
	g.controller.Reset()
	g.controller.Shutdown(done)
	g.settle()
	equal(t, "shutdowns finished while the device stalls", len(outcomes), 0)
	g.devices[0].Resume()
	g.settle()
	g.writeUnflushed(1)
	g.devices[0].Fail(nvme.WriteFault)
	g.controller.Shutdown(done)
	if len(outcomes) != 2 || outcomes[0] != nvme.Success || outcomes[1].Code() != nvme.WriteFault {
		t.Errorf("shutdowns ended with %v, want success and then a write fault", outcomes)
	}
}

func TestCloseDuringAShutdownLetsGoOfTheState(t *testing.T) {
	state := new(nvmf.ControllerState)
	g := newRig(t, 1, nvmf.ControllerConfig{State: state})
	g.writeUnflushed(1)
	g.devices[0].Stall()
	g.controller.Shutdown(func(nvme.Status) { t.Error("the shutdown finished") })
	g.controller.Close()
	before := string(stateBytes(state))
	g.settle() // The device ends the cancelled flush only now, when the state may be unmapped.
	equal(t, "whether the state was touched", string(stateBytes(state)) != before, false)
}

func hasPointers(kind reflect.Type) bool {
	switch kind.Kind() {
	case reflect.Array:
		return hasPointers(kind.Elem())
	case reflect.Struct:
		for field := range kind.Fields() {
			if hasPointers(field.Type) {
				return true
			}
		}
		return false
	}
	return kind.Kind() > reflect.Uint64
}

func stateBytes(state *nvmf.ControllerState) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(state)), unsafe.Sizeof(*state))
}

func TestStateFitsSharedMemory(t *testing.T) {
	kind := reflect.TypeFor[nvmf.ControllerState]()
	equal(t, "has pointers", hasPointers(kind), false)
	equal(t, "size (a new layout needs a new version)", kind.Size(), 10944)

	state := new(nvmf.ControllerState)
	equal(t, "a new state's fault", state.Validate(), nil)
	copy(stateBytes(state), dirty(int(kind.Size())))
	equal(t, "a later version is refused", state.Validate() != nil, true)
}

// successor returns another process's controller, on a copy of the state as it is at this instant.
func successor(t *testing.T, state *nvmf.ControllerState, namespaces int) *rig {
	adopted := new(nvmf.ControllerState)
	copy(stateBytes(adopted), stateBytes(state))
	g := newRig(t, namespaces, nvmf.ControllerConfig{State: adopted})
	g.must(adopted.Validate())
	return g
}

func TestSuccessorAdoptsTheState(t *testing.T) {
	state := new(nvmf.ControllerState)
	g := newRig(t, 1, nvmf.ControllerConfig{State: state})
	g.enableEvents(nvme.NoticeNamespaceChanged)
	g.ok(g.admin(setFeature(nvme.FeatureInterruptCoalescing, 0x0102), nil))
	g.ok(g.io(blockCommand(nvme.OpWrite, 0, 1), dirty(blockBytes)))
	g.io(nvme.Command{Opcode: 0xff}, nil)
	want := g.smart()

	same := successor(t, state, 1)
	equal(t, "SMART log", same.smart(), want)
	equal(t, "feature", same.ok(same.admin(getFeature(nvme.FeatureInterruptCoalescing, 0, 0), nil)).Result, 0x0102)
	same.pending(same.requestEvent())

	grown := successor(t, state, 2)
	grown.expectEvent(grown.requestEvent(), nvme.EventNamespaceChanged)
}

func TestEventThatThePredecessorNeverSentIsSentAgain(t *testing.T) {
	state := new(nvmf.ControllerState)
	g := newRig(t, 0, nvmf.ControllerConfig{State: state})
	g.enableEvents(nvme.NoticeNamespaceChanged)
	x := g.requestEvent()
	g.add(1)

	next := successor(t, state, 1)
	x.Replayed, x.completions = true, 0
	next.controller.Admin(&x.Request)
	next.expectEvent(x, nvme.EventNamespaceChanged)
}

func TestChangedListThatThePredecessorConsumedIsNotLost(t *testing.T) {
	state := new(nvmf.ControllerState)
	g := newRig(t, 0, nvmf.ControllerConfig{State: state})
	g.add(1)
	x := g.ok(g.admin(nvme.GetLogPage(nvme.LogChangedNamespaces, 0, 0, 4096), dirty(4096)))

	next := successor(t, state, 1)
	x.Replayed, x.completions = true, 0
	next.controller.Admin(&x.Request)
	equal(t, "the first of the list", nsids(next.ok(x).data)[0], 1)
}

// load keeps one write going on a running poller.
type load struct {
	exchange
	poller    *poller.Poller
	again     func()
	succeeded *atomic.Int64
	strange   *atomic.Int64
}

func (l *load) Complete(r *nvmf.Request) {
	switch r.Status.Code() {
	case nvme.Success:
		l.succeeded.Add(1)
	case nvme.InvalidField:
	default:
		l.strange.Add(1)
	}
	runtime.Gosched()
	l.poller.Post(l.again)
}

func TestNamespacesComeAndGoUnderIO(t *testing.T) {
	pollers := pollertest.Start(t, 2)
	subsystem, err := nvmf.NewSubsystem(nvmf.SubsystemConfig{NQN: testNQN})
	if err != nil {
		t.Fatal(err)
	}
	controller := subsystem.NewController(pollers[0], nvmf.ControllerConfig{})
	var succeeded, strange atomic.Int64
	var stop atomic.Bool
	defer stop.Store(true)
	for i := range uint16(4) {
		l := &load{poller: pollers[i%2], succeeded: &succeeded, strange: &strange}
		l.Command, l.Transport, l.data = blockCommand(nvme.OpWrite, uint64(i), 1), l, dirty(blockBytes)
		queue := controller.NewQueue(l.poller, i+1)
		l.again = func() {
			if !stop.Load() {
				queue.Execute(&l.Request)
			}
		}
		l.poller.Post(l.again)
	}
	for round := range 30 {
		device := devicetest.New(t, blockBytes, 4)
		equal(t, "adding", subsystem.AddNamespace(1, idOf(1), device), nil)
		for goal := succeeded.Load() + 8; succeeded.Load() < goal; {
			subsystem.Stats()
		}
		if round%2 == 0 {
			device.Stall()
			for device.Stalled() < 4 {
				runtime.Gosched()
			}
		}
		equal(t, "removing", subsystem.RemoveNamespace(1), nil)
		equal(t, "open channels", device.Channels(), 0)
	}
	equal(t, "unexpected statuses", strange.Load(), 0)
}
