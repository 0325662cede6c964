package remote

import (
	"context"
	"maps"
	"slices"
	"time"
)

const (
	// promptTime is how long every volume may be kept waiting for the writes of one.
	promptTime = 20 * time.Millisecond
	// lastWritesTime is the least that a volume which was prompt just now gets for its last writes.
	lastWritesTime = 250 * time.Millisecond
	// writeCheckInterval is how often the pollers are asked for their writes in flight.
	writeCheckInterval = time.Millisecond
)

// Drain prepares for a successor without letting one volume's trouble lengthen the pause of the others.
//
// Only a write that the target has is worth waiting for, because the successor would have to fence it. So volumes
// whose writes are slow are paused first, and have until ctx ends while the others go on serving. Then Drain calls
// stop, which must stop the front ends, and leave their unfinished commands to the successor once its own context
// ends. That happens as soon as the other volumes have no write in flight. Volumes may stay paused afterwards.
func (f *Fabric) Drain(ctx context.Context, stop func(context.Context) error) error {
	f.mu.Lock()
	prompt := slices.DeleteFunc(slices.Collect(maps.Values(f.volumes)), func(v *Volume) bool { return v == nil })
	f.mu.Unlock()
	for ctx.Err() == nil {
		slow := f.pauseSlow(prompt)
		if len(slow) == 0 {
			break
		}
		prompt = slices.DeleteFunc(prompt, func(v *Volume) bool { return slices.Contains(slow, v) })
		f.awaitWrites(ctx, slow, 10*writeCheckInterval)
	}

	limit := lastWritesTime
	if deadline, ok := ctx.Deadline(); ok {
		limit = max(limit, time.Until(deadline))
	}
	stopping, giveUp := context.WithTimeout(context.WithoutCancel(ctx), limit)
	defer giveUp()
	go func() {
		select {
		case <-stopping.Done():
		case <-time.After(promptTime):
			for _, v := range prompt {
				v.Pause()
			}
			f.awaitWrites(stopping, prompt, writeCheckInterval)
			giveUp()
		}
	}()
	return stop(stopping)
}

// pauseSlow returns the volumes whose writes do not end within promptTime, and leaves only those paused.
func (f *Fabric) pauseSlow(volumes []*Volume) []*Volume {
	resume := map[*Volume]func(){}
	for _, v := range volumes {
		resume[v] = v.Pause()
	}
	ctx, cancel := context.WithTimeout(f.ctx, promptTime)
	defer cancel()
	slow := volumes
	for waiting := true; waiting; waiting = len(slow) > 0 && pause(ctx, writeCheckInterval) {
		slow = f.withWritesInFlight(slow)
		for v := range resume {
			if !slices.Contains(slow, v) {
				resume[v]()
				delete(resume, v)
			}
		}
	}
	return slow
}

func (f *Fabric) awaitWrites(ctx context.Context, volumes []*Volume, interval time.Duration) {
	for waiting := true; waiting; waiting = len(volumes) > 0 && pause(ctx, interval) {
		volumes = f.withWritesInFlight(volumes)
	}
}

// pause reports whether the whole time passed before ctx ended.
func pause(ctx context.Context, length time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(length):
		return true
	}
}

func (f *Fabric) withWritesInFlight(volumes []*Volume) []*Volume {
	writing := map[*Volume]bool{}
	for _, g := range f.pollGroups {
		g.poller.Call(func() {
			for c := g.channels.Front(); c != nil; c = c.node.Next() {
				for t := c.tasks.Front(); t != nil && !writing[c.volume]; t = t.node.Next() {
					writing[c.volume] = t.route != nil && t.request.Op.Modifies()
				}
			}
		})
	}
	return slices.DeleteFunc(slices.Clone(volumes), func(v *Volume) bool { return !writing[v] })
}
