package vfiouser

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/host/workload"
	"github.com/npid-project/npid/npi/internal/crash"
	"github.com/npid-project/npid/npi/internal/npitest"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

func TestRestartsUnderLoad(t *testing.T) {
	for _, doorbells := range []host.Doorbells{host.DoorbellsAuto, host.DoorbellsTrapped, host.DoorbellsMapped} {
		t.Run(doorbells.String(), func(t *testing.T) {
			d := startDaemon(t, Options{})
			c := d.open(t, host.Options{Doorbells: doorbells})
			verifier := workload.NewVerifier(workload.VerifyOptions{Queues: 3, Depth: 16, MaxIOBytes: 16 << 10})
			load, stop := context.WithCancel(t.Context())
			defer stop()
			result := make(chan error, 1)
			go func() { result <- verifier.Run(load, c) }()

			var descriptors []int
			for range 10 {
				done := verifier.Stats().Commands()
				eventually(t, "progress", func() bool { return verifier.Stats().Commands() > done+200 || len(result) > 0 })
				d.restart(t, func() {})
				descriptors = append(descriptors, openDescriptors(t))
			}
			stop()
			check(t, <-result)
			check(t, verifier.Check(t.Context(), c))
			equal(t, "the number of resets", d.server.Status().Resets, 0)
			if descriptors[9] >= descriptors[1]+8 {
				t.Fatalf("descriptors pile up: %v", descriptors)
			}
		})
	}
}

func TestHalfAMessageSurvivesARestart(t *testing.T) {
	d := startDaemon(t, Options{})
	c := d.attach(t)
	fd, _ := newMemory(t, nvme.PageBytes)
	wire := message(7, commandDMAMap, 0, mapBody(0, nvme.PageBytes))
	c.write(wire[:20], fd)
	eventually(t, "the descriptor to be stored", func() bool { return d.store.Len() == 4 })
	d.restart(t, func() { c.write(wire[20:]) })
	equal(t, "the reply", c.receive().header, header{id: 7, command: commandDMAMap, size: headerBytes, flags: flagReply})
	equal(t, "the size mapped", d.server.Status().MappedBytes, nvme.PageBytes)
}

func TestHostsComeAndGoWhileNoDaemonRuns(t *testing.T) {
	d := startDaemon(t, Options{})
	old := d.attach(t).enable()
	var next *client
	d.restart(t, func() {
		check(t, old.conn.Close())
		next = d.dial(t)
	})
	next.must(commandVersion, vmmVersion)
	next.enable().complete()
}

func TestSuccessorFinishesClearingAHostAway(t *testing.T) {
	d := startDaemon(t, Options{})
	c := d.attach(t).enable()
	d.server.home.Call(func() { d.server.state.phase = phaseNone })
	d.restart(t, func() {})
	c.expectEnd()
	eventually(t, "the host's descriptors to go", func() bool { return d.store.Len() == 2 })
	equal(t, "the number of warnings", d.logged("dropped"), 0)
}

func TestConnectionThatCannotBeAdoptedIsDropped(t *testing.T) {
	for name, damage := range map[string]func(*daemon){
		"version":    func(d *daemon) { d.server.state.magic += 1 << 24 },
		"inbox":      func(d *daemon) { d.server.state.progress.Add(1) },
		"outbox":     func(d *daemon) { d.server.state.progress.Add(1 << 50) },
		"page":       func(d *daemon) { d.server.store.remove(namePage) },
		"whole lost": func(d *daemon) { *d.server.state = state{} },
	} {
		t.Run(name, func(t *testing.T) {
			d := startDaemon(t, Options{Doorbells: DoorbellsMapped})
			c := d.attach(t).enable()
			d.server.stop()
			d.server.home.Call(func() {
				d.server.connection.stopWatching()
				d.server.connection.disconnecting = true // so that it does not look at the damage
				damage(d)
			})
			d.restart(t, func() {})
			c.expectEnd()
			equal(t, "the number of log lines", d.logged("dropped"), 1)
			d.attach(t).enable().complete()
		})
	}
}

// process is one life of a daemon. It dies by having its pollers stand still for ever.
type process struct {
	pollers []*poller.Poller
	server  atomic.Pointer[Server]
	dying   atomic.Bool
	still   chan struct{}
}

func (p *process) standStill() {
	p.still <- struct{}{}
	select {}
}

func (p *process) die() {
	for _, other := range p.pollers {
		other.Post(p.standStill)
	}
	p.standStill()
}

// superviseCrashes runs a daemon that dies the nth time that it reaches each crash point, for each n of when.
func (d *daemon) superviseCrashes(t *testing.T, when ...int) (finish func() (kills int)) {
	var sites npitest.Sites
	var current atomic.Pointer[process]
	var fate sync.Mutex // orders the last death and the end of the test
	spared := true
	crash.SetHook(func() {
		p := current.Load()
		fate.Lock()
		doomed := p.dying.Load() || !spared && slices.Contains(when, sites.Hit())
		p.dying.Store(doomed)
		fate.Unlock()
		if doomed {
			p.die()
		}
	})
	t.Cleanup(func() { crash.SetHook(nil) })
	spare := func(spare bool) {
		fate.Lock()
		defer fate.Unlock()
		spared = spare
	}
	awaitLife := func() {
		eventually(t, "a daemon that lives", func() bool {
			p := current.Load()
			return p.server.Load() != nil && !p.dying.Load()
		})
	}
	spawn := func() *process {
		p := &process{still: make(chan struct{})}
		for i := range 2 {
			started, err := poller.Start(poller.Config{Index: i})
			must(err)
			p.pollers = append(p.pollers, started)
		}
		current.Store(p)
		store := d.store
		go func() {
			f, err := d.newFunction(p.pollers, store)
			must(err)
			s, err := Serve(f, d.path, Options{})
			must(err)
			p.server.Store(s)
		}()
		return p
	}

	kills, stop := 0, make(chan struct{})
	var supervisor sync.WaitGroup
	p := spawn()
	supervisor.Go(func() {
		for {
			select {
			case <-stop:
				return
			case <-p.still:
			}
			<-p.still
			kills++
			if s := p.server.Load(); s != nil {
				_ = unix.Close(s.listener)
			}
			var err error
			d.store, err = d.store.Successor()
			must(err)
			p = spawn()
		}
	})
	awaitLife()
	spare(false)
	return func() int {
		spare(true)
		awaitLife()
		close(stop)
		supervisor.Wait()
		equal(t, "the number of failures", p.server.Load().Status().Failures, 0)
		check(t, p.server.Load().Close())
		for _, poller := range p.pollers {
			poller.Stop()
		}
		return kills
	}
}

func must(err error) {
	if err != nil {
		panic(err)
	}
}

// The host's driver fails on a reply or a completion that comes twice or never, and on a lost interrupt.
func TestCrashAtEveryPoint(t *testing.T) {
	when := []int{1, 2, 5}
	if testing.Short() {
		when = when[:1]
	}
	for _, doorbells := range []host.Doorbells{host.DoorbellsAuto, host.DoorbellsMapped} {
		t.Run(doorbells.String(), func(t *testing.T) {
			d := newDaemon(t)
			finish := d.superviseCrashes(t, when...)
			verifier := workload.NewVerifier(workload.VerifyOptions{Commands: 100, MaxIOBytes: 16 << 10})
			for range 2 {
				c := d.open(t, host.Options{Doorbells: doorbells})
				check(t, verifier.Run(t.Context(), c))
				check(t, c.ResetFunction(t.Context()))
				check(t, c.Enable(t.Context()))
				check(t, verifier.Check(t.Context(), c))
				check(t, c.Close(t.Context()))
			}
			if kills := finish(); kills < 30 {
				t.Fatalf("only %d kills", kills)
			}
			equal(t, "the number of descriptors left in the store", d.store.Len(), 0)
		})
	}
}
