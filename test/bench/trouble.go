package main

import (
	"context"
	"math"
	"time"
)

const (
	troubledTenants = 63
	// Of those that are throttled or stuck, this many of each have their volumes in the healthy tenant's subsystem.
	sharingTenants = 4

	throttledSpacing       = 10 * time.Millisecond // 100 IOPS
	slowPathBytesPerSecond = 4 << 20
	forever                = 24 * time.Hour
	// starvation is how long after a run's end the healthy tenant may still wait, before the target ends the trouble for it.
	starvation = 250 * time.Millisecond
)

// besideTrouble compares a healthy tenant beside others that are throttled, stuck or flooding a slow path with one
// that has a daemon to itself. The trouble lasts throughout the row, so its daemon is stopped during the other's runs.
func (b *bench) besideTrouble(ctx context.Context, s shape) ([]contender, error) {
	each := b.shrunk(troubledTenants / 3)
	healthy, held, flooded, gates := b.load.target.addTrouble(each)
	var trials []trial
	for _, exports := range [][]export{append(append([]export{healthy}, held...), flooded...), {healthy}} {
		d, err := b.startDaemon(ctx, b.program, deployment{pollerCPUs: b.cpus.subject, exports: exports}, &b.undo)
		if err != nil {
			return nil, err
		}
		guests, err := d.attachAll(ctx, d.paths[:1], guestOptions{asVM: true, memoryBytes: s.memoryBytes()}, &b.undo)
		if err != nil {
			return nil, d.explain(err)
		}
		trials = append(trials, trial{subject: &d.subject, drive: b.load.newDrive(s, d.layout, guests...)})
	}
	troubled := &trials[0]
	paths := troubled.paths[1:]
	if err := b.pester(ctx, troubled.subject, paths[:len(held)], shape{ioBytes: blockBytes, depth: 128}); err != nil {
		return nil, err
	}
	if err := b.pester(ctx, troubled.subject, paths[len(held):], shape{ioBytes: maxIOBytes, depth: 32, writePercent: 100}); err != nil {
		return nil, err
	}
	b.undo.add(troubled.kill) // It would wait for the stuck commands.
	troubled.pauses = true
	troubled.meanwhile = func(ctx context.Context) error {
		for wait := 2*b.duration + starvation; pause(ctx, wait); wait = time.Millisecond {
			b.load.poller.Call(func() {
				for _, g := range gates {
					g.release(math.MaxInt64)
				}
			})
		}
		return nil
	}
	pause(ctx, 10*b.duration) // for the queues and the sockets to fill
	return []contender{b.contend(nameNpid, *troubled), b.contend(nameAlone, trials[1])}, nil
}

// addTrouble makes a healthy namespace, and the given number that are throttled, that are stuck, and behind a slow path.
func (t *target) addTrouble(each int) (healthy export, held, flooded []export, gates []*gate) {
	shared := subsystem{namespaces: 1, gates: map[uint32]*gate{}}
	for i := range each {
		for _, g := range []*gate{newGate(t.poller, 0, throttledSpacing), newGate(t.poller, forever, 0)} {
			gates = append(gates, g)
			if i < sharingTenants {
				shared.namespaces++
				shared.gates[shared.namespaces] = g
			} else {
				held = append(held, t.addSubsystem(subsystem{namespaces: 1, gates: map[uint32]*gate{1: g}}).exports()...)
			}
		}
		flooded = append(flooded, t.addSubsystem(subsystem{namespaces: 1, slowBytesPerSecond: slowPathBytesPerSecond}).exports()...)
	}
	sharing := t.addSubsystem(shared).exports()
	return sharing[0], append(held, sharing[1:]...), flooded, gates
}

// pester keeps the devices' queues full until the row ends, whatever becomes of the commands.
func (b *bench) pester(ctx context.Context, at *subject, paths []string, s shape) error {
	guests, err := at.attachAll(ctx, paths, guestOptions{asVM: true, memoryBytes: s.memoryBytes()}, &b.undo)
	if err != nil {
		return at.explain(err)
	}
	d := b.load.newDrive(s, at.layout, guests...)
	d.unscored = true
	b.undo.add(func() { b.load.poller.Call(d.stop) })
	_, err = d.start(forever)
	return err
}

// pause reports whether the time passed before the context ended.
func pause(ctx context.Context, length time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(length):
		return true
	}
}
