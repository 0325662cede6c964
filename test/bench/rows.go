package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"time"

	"github.com/npid-project/npid/internal/host"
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
	nameBaseline = "baseline" // npid without what the row adds, or another build of it
)

// row is one line of the results. What prepare starts is stopped after the row.
type row struct {
	name string
	shape
	prepare func(*bench, context.Context, shape) ([]contender, error)
}

var (
	deepReads = shape{ioBytes: 4 << 10, depth: 128}

	rows = []row{
		{"randread-4k-qd128", deepReads, (*bench).sideBySide},
		{"randwrite-4k-qd128", shape{ioBytes: 4 << 10, depth: 128, writePercent: 100}, (*bench).sideBySide},
		{"randrw70-4k-qd128", shape{ioBytes: 4 << 10, depth: 128, writePercent: 30}, (*bench).sideBySide},
		{"read-128k-qd16", shape{ioBytes: 128 << 10, depth: 16, sequential: true}, (*bench).sideBySide},
		{"write-128k-qd16", shape{ioBytes: 128 << 10, depth: 16, writePercent: 100, sequential: true}, (*bench).sideBySide},
		{"randread-4k-qd1", shape{ioBytes: 4 << 10, depth: 1}, (*bench).sideBySide},
		{"randwrite-4k-qd1", shape{ioBytes: 4 << 10, depth: 1, writePercent: 100}, (*bench).sideBySide},
		{"under-control-calls", deepReads, (*bench).underControlCalls},
		{"beside-64-idle", deepReads, (*bench).besideIdleDevices},
		{"two-pollers", deepReads, (*bench).twoPollers},
		{"idle-64", shape{}, (*bench).idle},
	}
)

func (b *bench) sideBySide(_ context.Context, s shape) ([]contender, error) {
	contenders := []contender{b.contend(nameNpid, trial{subject: &b.npid.subject, shape: s})}
	if b.previous != nil {
		contenders = append(contenders, b.contend(nameBaseline, trial{subject: &b.previous.subject, shape: s}))
	}
	if b.spdk != nil {
		contenders = append(contenders, b.contend(nameSPDK, trial{subject: &b.spdk.subject, shape: s}))
	}
	if !b.noFloor {
		contenders = append(contenders, contender{nameFloor, func(ctx context.Context) (sample, error) { return b.measureFloor(ctx, s) }})
	}
	return contenders, nil
}

// underControlCalls lets the control plane run on any CPU that is not the poller's, as a card would.
func (b *bench) underControlCalls(ctx context.Context, s shape) ([]contender, error) {
	d, err := b.startDaemon(ctx, b.program, b.cpus.subject, b.cpus.spare, 1)
	if err != nil {
		return nil, err
	}
	b.onStop(d.stop)
	return []contender{
		b.contend(nameNpid, trial{subject: &d.subject, shape: s, meanwhile: d.loadControlPlane}),
		b.contend(nameBaseline, trial{subject: &d.subject, shape: s}),
	}, nil
}

// loadControlPlane calls and scrapes the daemon until ctx ends.
func (d *daemon) loadControlPlane(ctx context.Context) (err error) {
	client := http.Client{Transport: &http.Transport{DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", d.metricsPath())
	}}}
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
			err = errors.Join(err, scrape(&client))
		}
		<-ticker.C
	}
	return err
}

// scrape asks for gzip as Prometheus does, and spares the load's CPU the unpacking.
func scrape(client *http.Client) error {
	response, err := client.Do(&http.Request{
		URL: &url.URL{Scheme: "http", Host: "npid", Path: "/metrics"}, Header: http.Header{"Accept-Encoding": {"gzip"}},
	})
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("scrape: %s", response.Status)
	}
	_, err = io.Copy(io.Discard, response.Body)
	return err
}

// startWithIdleHosts starts a daemon whose devices, after the first, each have a host that read once and fell silent.
func (b *bench) startWithIdleHosts(ctx context.Context) (*daemon, error) {
	d, err := b.startDaemon(ctx, b.program, b.cpus.subject, nil, 1+idleDevices)
	if err != nil {
		return nil, err
	}
	b.onStop(d.stop)
	for i := 1; i <= idleDevices; i++ {
		idler, err := b.load.attach(ctx, d.devicePath(i), host.Options{}, shape{ioBytes: blockBytes, depth: 1}, 1)
		if err != nil {
			return nil, d.explain(err)
		}
		b.onStop(idler.controller.Abandon)
		if _, err := b.load.measure(idler.workload, plain64, func() error { return b.load.run(ctx, idler, 0) }); err != nil {
			return nil, d.explain(err)
		}
	}
	return d, nil
}

func (b *bench) besideIdleDevices(ctx context.Context, s shape) ([]contender, error) {
	d, err := b.startWithIdleHosts(ctx)
	if err != nil {
		return nil, err
	}
	return []contender{
		b.contend(nameNpid, trial{subject: &d.subject, shape: s}),
		b.contend(nameBaseline, trial{subject: &b.npid.subject, shape: s}),
	}, nil
}

// twoPollers spreads the depth over two queues. With only two CPUs, the second poller has to share the load's.
func (b *bench) twoPollers(ctx context.Context, s shape) ([]contender, error) {
	d, err := b.startDaemon(ctx, b.program, []int{b.cpus.subject[0], b.cpus.control()[0]}, nil, 1)
	if err != nil {
		return nil, err
	}
	b.onStop(d.stop)
	return []contender{
		b.contend(nameNpid, trial{subject: &d.subject, shape: s, queues: 2}),
		b.contend(nameBaseline, trial{subject: &b.npid.subject, shape: s, queues: 2}),
	}, nil
}

// idle compares npid's 64 devices with SPDK's one.
func (b *bench) idle(ctx context.Context, _ shape) ([]contender, error) {
	d, err := b.startWithIdleHosts(ctx)
	if err != nil {
		return nil, err
	}
	contenders := []contender{b.watch(nameNpid, &d.subject)}
	if b.spdk != nil {
		contenders = append(contenders, b.watch(nameSPDK, &b.spdk.subject))
	}
	return contenders, nil
}

// watch counts all the CPU time of a subject that has nothing to do.
func (b *bench) watch(name string, idler *subject) contender {
	return contender{name, func(ctx context.Context) (s sample, err error) {
		defer idler.wake()()
		before, errBefore := idler.cpuTime()
		start := time.Now()
		select {
		case <-ctx.Done():
		case <-time.After(b.duration):
		}
		after, errAfter := idler.cpuTime()
		s.elapsed, s.busy = time.Since(start), after-before
		s.residentBytes, err = idler.residentBytes()
		return s, errors.Join(ctx.Err(), errBefore, errAfter, err)
	}}
}
