package remote

import (
	"context"
	"fmt"
	"slices"
)

// Rescan reads the volume's discovery logs again, and its namespace on every connected path. When it returns, Info
// and Identity show what the targets say now. It fails if no path is live.
func (v *Volume) Rescan(ctx context.Context) error {
	f := v.fabric
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, d := range v.discoveryClients {
		d.refresh()
	}
	wanted := map[*volumePath]uint64{}
	for _, vp := range v.volumePaths {
		vp.rescansAsked++
		wanted[vp] = vp.rescansAsked
		vp.path.work.raise()
		if vp.path.session == nil {
			vp.path.retry.raise()
		}
	}
	pending := func(vp *volumePath) bool { return vp.path.session != nil && vp.rescansDone < wanted[vp] }
	for slices.ContainsFunc(v.volumePaths, pending) {
		if err := f.await(ctx, &v.updated); err != nil {
			return fmt.Errorf("%w: a path to volume %s has not answered: %w", ErrUnreachable, v, err)
		}
	}
	return v.awaitRoute(ctx)
}

// pathFailed has the discovery logs read again if the volume has lost a path, and for as long as it has none to
// use. The target may have moved, and not every service sends events.
func (v *Volume) pathFailed(lost bool) {
	if !lost && slices.ContainsFunc(v.volumePaths, (*volumePath).usable) {
		return
	}
	for _, d := range v.discoveryClients {
		for _, s := range d.services {
			s.suspect.raise()
		}
	}
}
