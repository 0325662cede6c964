package main

import (
	"context"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"
)

const (
	// networkDelay is how long a target across a network takes to answer.
	networkDelay = 200 * time.Microsecond
	// fleetMemoryBytes is all the guests' buffers. Reads go through one half and writes the other, and neither fits in a cache.
	fleetMemoryBytes = 256 << 20
)

// site is what a card is set up for: VMs that each have a device, and a subsystem of their own on the target.
type site struct {
	tenants     int
	sectorShift int
	tls         bool
	virtio      bool
	compress    bool
}

// fleet is each program under test, set up for a site and with its guests attached. That is slow, so rows share it.
type fleet struct {
	site
	members []member
	undo    cleanups
}

type member struct {
	name string
	*subject
	guests []guest
}

// tenantRows are those whose hosts are VMs. Rows of one site are adjacent.
func tenantRows() (list []row) {
	add := func(at site, suffix string, depth int, delay time.Duration, stretch int) {
		for i, pattern := range []string{"read", "write"} {
			list = append(list, row{
				name:    fmt.Sprintf("vm%d-%s-qd%d-%dus%s", at.tenants, pattern, depth, delay.Microseconds(), suffix),
				shape:   shape{ioBytes: blockBytes, depth: depth, writePercent: 100 * i, delay: delay},
				prepare: at.prepare(), stretch: stretch,
			})
		}
	}
	for _, depth := range []int{1, 4} {
		add(site{tenants: 32}, "", depth, 0, 1)
		add(site{tenants: 32}, "", depth, networkDelay, 1)
	}
	for _, depth := range []int{1, 4} {
		add(site{tenants: 256}, "", depth, 0, 4)
		add(site{tenants: 256}, "", depth, networkDelay, 4)
	}
	add(site{tenants: 32, sectorShift: 3}, "-512", 4, networkDelay, 1)
	add(site{tenants: 32, tls: true}, "-tls", 4, networkDelay, 1)
	add(site{tenants: 32, virtio: true}, "-virtio", 4, 0, 1)
	add(site{tenants: 1, virtio: true}, "-virtio", 128, 0, 1)
	add(site{tenants: 1}, "", 1, networkDelay, 1)
	paced := shape{ioBytes: blockBytes, depth: 1, delay: networkDelay, interval: time.Millisecond}
	return append(list, row{"vm1-1000-iops", paced, site{tenants: 1}.prepare(), 4})
}

func (at site) prepare() func(*bench, context.Context, shape) ([]contender, error) {
	return func(b *bench, ctx context.Context, s shape) ([]contender, error) { return b.manyTenants(ctx, at, s) }
}

func (b *bench) manyTenants(ctx context.Context, at site, s shape) (contenders []contender, err error) {
	at.tenants = b.shrunk(at.tenants)
	if b.fleet.site != at {
		b.fleet.undo.unwind(0)
		b.fleet = fleet{site: at}
		if err := b.startFleet(ctx); err != nil {
			return nil, err
		}
	}
	for _, m := range b.fleet.members {
		if err := b.touchBuffers(ctx, m, s); err != nil {
			return nil, m.explain(err)
		}
		contenders = append(contenders, b.contend(m.name, trial{subject: m.subject, drive: b.load.newDrive(s, m.layout, m.guests...)}))
	}
	return contenders, nil
}

func (b *bench) startFleet(ctx context.Context) error {
	f := &b.fleet
	plan := deployment{pollerCPUs: b.cpus.subject, asVM: true, tls: f.tls, virtio: f.virtio}
	for range f.tenants {
		plan.exports = append(plan.exports, b.load.target.addSubsystem(subsystem{namespaces: 1, sectorShift: f.sectorShift}).exports()...)
	}
	var err error
	if f.compress {
		f.members, err = b.startWithAndWithoutCompress(ctx, plan, &f.undo)
	} else {
		f.members, err = b.startMembers(ctx, plan, &f.undo)
	}
	if err != nil {
		return err
	}
	if plan.virtio {
		plan.virtio = false
		d, err := b.startDaemon(ctx, b.program, plan, &f.undo)
		if err != nil {
			return err
		}
		f.members = append(f.members, member{name: nameNVMe, subject: &d.subject})
	}
	for i := range f.members {
		m, options := &f.members[i], guestOptions{asVM: true, memoryBytes: b.shrunk(fleetMemoryBytes) / f.tenants}
		if m.guests, err = m.attachAll(ctx, m.paths, options, &f.undo); err != nil {
			return m.explain(err)
		}
	}
	return nil
}

func (s *subject) attachAll(ctx context.Context, paths []string, options guestOptions, undo *cleanups) (guests []guest, err error) {
	defer s.wake()()
	guests = make([]guest, len(paths))
	err = severalAtOnce(len(paths), func(i int) (err error) {
		guests[i], err = s.open(ctx, paths[i], options)
		return err
	})
	for _, g := range guests {
		if g != nil {
			undo.add(g.abandon)
		}
	}
	return guests, err
}

// severalAtOnce is for steps that mostly wait: npid for its state file, and SPDK for its next look at a socket.
func severalAtOnce(count int, step func(i int) error) error {
	var group errgroup.Group
	group.SetLimit(32)
	for i := range count {
		group.Go(func() error { return step(i) })
	}
	return group.Wait()
}

// touchBuffers has the subject take its page faults on the guests' memory before anything is measured.
func (b *bench) touchBuffers(ctx context.Context, m member, s shape) error {
	const depth, step = 8, 20 * time.Millisecond
	defer m.wake()()
	d := b.load.newDrive(shape{ioBytes: s.ioBytes, depth: depth, writePercent: s.writePercent}, m.layout, m.guests...)
	_, err := b.load.measure(d.workload, func() (err error) {
		for err == nil && d.err == nil && !d.usedEveryBuffer() {
			err = d.run(ctx, step)
		}
		return err
	})
	return err
}
