package main

import (
	"context"
	"errors"
	"slices"
	"time"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

const (
	idleDevices = 64
	// The control plane's load: 100 gRPC calls and 10 scrapes a second.
	callInterval   = 10 * time.Millisecond
	callsPerScrape = 10
)

// The names of the contenders.
const (
	nameNpid     = "npid"
	nameSPDK     = "spdk"
	nameFloor    = "floor"
	nameBaseline = "baseline" // another build of npid
	nameAlone    = "alone"    // npid without what the row adds
)

// row is one line of the results. What prepare starts is stopped after the row.
type row struct {
	name string
	shape
	prepare func(*bench, context.Context, shape) ([]contender, error)
	stretch int // Its runs are this many times as long, and as few.
}

var (
	deepReads = shape{ioBytes: 4 << 10, depth: 128}

	rows = slices.Concat([]row{
		{"randread-4k-qd128", deepReads, (*bench).sideBySide, 1},
		{"randwrite-4k-qd128", shape{ioBytes: 4 << 10, depth: 128, writePercent: 100}, (*bench).sideBySide, 1},
		{"randrw70-4k-qd128", shape{ioBytes: 4 << 10, depth: 128, writePercent: 30}, (*bench).sideBySide, 1},
		{"read-128k-qd16", shape{ioBytes: 128 << 10, depth: 16, sequential: true}, (*bench).sideBySide, 1},
		{"write-128k-qd16", shape{ioBytes: 128 << 10, depth: 16, writePercent: 100, sequential: true}, (*bench).sideBySide, 1},
		{"randread-4k-qd1", shape{ioBytes: 4 << 10, depth: 1}, (*bench).sideBySide, 1},
		{"randwrite-4k-qd1", shape{ioBytes: 4 << 10, depth: 1, writePercent: 100}, (*bench).sideBySide, 1},
		{"under-control-calls", deepReads, (*bench).underControlCalls, 6},
		{"beside-64-idle", deepReads, (*bench).besideIdleDevices, 1},
		{"two-pollers", deepReads, (*bench).twoPollers, 1},
		{"idle-64", shape{}, (*bench).idle, 6},
		{"beside-63-troubled-0us", shape{ioBytes: 4 << 10, depth: 1}, (*bench).besideTrouble, 2},
		{"beside-63-troubled-200us", shape{ioBytes: 4 << 10, depth: 1, delay: networkDelay}, (*bench).besideTrouble, 4},
		{"scrape-4000", shape{}, (*bench).scrapeManyVolumes, 12},
	}, tenantRows(), compressRows())
)

// onePoller is a poller with the given number of devices, whose volumes are in one subsystem.
func (b *bench) onePoller(devices int) deployment {
	exports := b.load.target.addSubsystem(subsystem{namespaces: uint32(devices)}).exports()
	return deployment{pollerCPUs: b.cpus.subject, exports: exports, asVM: b.asVM}
}

func (b *bench) sideBySide(ctx context.Context, s shape) (contenders []contender, err error) {
	members, err := b.startMembers(ctx, b.onePoller(1), &b.undo)
	for _, m := range members {
		contenders = append(contenders, b.contend(m.name, trial{subject: m.subject, shape: s}))
	}
	if !b.noFloor {
		contenders = append(contenders, contender{name: nameFloor, measure: func(ctx context.Context) (sample, error) { return b.measureFloor(ctx, s) }})
	}
	return contenders, err
}

// againstAlone compares a trial with the same I/O on a daemon that has one poller and one device.
func (b *bench) againstAlone(ctx context.Context, t trial) ([]contender, error) {
	d, err := b.startDaemon(ctx, b.program, b.onePoller(1), &b.undo)
	if err != nil {
		return nil, err
	}
	return []contender{b.contend(nameNpid, t), b.contend(nameAlone, trial{subject: &d.subject, shape: t.shape, queues: t.queues})}, nil
}

// underControlCalls lets the control plane run on any CPU that is not the poller's, as a card would.
func (b *bench) underControlCalls(ctx context.Context, s shape) ([]contender, error) {
	plan := b.onePoller(1)
	plan.otherCPUs = b.cpus.spare
	d, err := b.startDaemon(ctx, b.program, plan, &b.undo)
	if err != nil {
		return nil, err
	}
	return []contender{
		b.contend(nameNpid, trial{subject: &d.subject, shape: s, meanwhile: d.loadControlPlane}),
		b.contend(nameAlone, trial{subject: &d.subject, shape: s}),
	}, nil
}

// loadControlPlane calls and scrapes the daemon until ctx ends.
func (d *daemon) loadControlPlane(ctx context.Context) (err error) {
	client := d.metricsClient()
	defer client.CloseIdleConnections()
	ticker, uncut := time.NewTicker(callInterval), context.WithoutCancel(ctx)
	defer ticker.Stop()
	for call := 0; err == nil && ctx.Err() == nil; call++ {
		if call%2 == 0 {
			_, err = d.control.GetStats(uncut, &npidv1.GetStatsRequest{})
		} else {
			_, err = d.control.ListVolumes(uncut, &npidv1.ListVolumesRequest{})
		}
		if call%callsPerScrape == 0 {
			_, failure := scrape(client, "")
			err = errors.Join(err, failure)
		}
		<-ticker.C
	}
	return err
}

// silenceHosts gives each device after the first a host that reads once and falls silent.
func (b *bench) silenceHosts(ctx context.Context, s *subject) error {
	once := shape{ioBytes: blockBytes, depth: 1}
	guests, err := s.attachAll(ctx, s.paths[1:], guestOptions{asVM: true, memoryBytes: once.memoryBytes()}, &b.undo)
	if err == nil {
		d := b.load.newDrive(once, s.layout, guests...)
		_, err = b.load.measure(d.workload, func() error { return d.run(ctx, 0) })
	}
	return s.explain(err)
}

func (b *bench) startWithIdleHosts(ctx context.Context, program string) (*subject, error) {
	d, err := b.startDaemon(ctx, program, b.onePoller(1+b.shrunk(idleDevices)), &b.undo)
	if err != nil {
		return nil, err
	}
	return &d.subject, b.silenceHosts(ctx, &d.subject)
}

func (b *bench) besideIdleDevices(ctx context.Context, s shape) ([]contender, error) {
	crowded, err := b.startWithIdleHosts(ctx, b.program)
	if err != nil {
		return nil, err
	}
	return b.againstAlone(ctx, trial{subject: crowded, shape: s})
}

// twoPollers spreads the depth over two queues. With only two CPUs, the second poller has to share the load's.
func (b *bench) twoPollers(ctx context.Context, s shape) ([]contender, error) {
	plan := b.onePoller(1)
	plan.pollerCPUs = []int{b.cpus.subject[0], b.cpus.control()[0]}
	d, err := b.startDaemon(ctx, b.program, plan, &b.undo)
	if err != nil {
		return nil, err
	}
	return b.againstAlone(ctx, trial{subject: &d.subject, shape: s, queues: 2})
}

// idle compares npid's 64 devices with SPDK's one.
func (b *bench) idle(ctx context.Context, _ shape) (contenders []contender, err error) {
	for _, build := range b.builds() {
		idler, err := b.startWithIdleHosts(ctx, build.program)
		if err != nil {
			return nil, err
		}
		contenders = append(contenders, b.watch(build.name, idler))
	}
	if b.spdkTree != "" {
		s, err := b.startSPDK(ctx, b.onePoller(1), &b.undo)
		if err != nil {
			return nil, err
		}
		contenders = append(contenders, b.watch(nameSPDK, &s.subject))
	}
	return contenders, nil
}

// watch counts all the CPU time of a subject that has nothing to do.
func (b *bench) watch(name string, idler *subject) contender {
	return contender{name: name, measure: func(ctx context.Context) (sample, error) {
		defer idler.wake()()
		return idler.observe(func(*sample) error {
			pause(ctx, b.duration)
			return ctx.Err()
		})
	}}
}
