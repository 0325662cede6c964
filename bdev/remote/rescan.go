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
	v.rereadDiscovery()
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
	if len(v.volumePaths) == 0 {
		return fmt.Errorf("%w: no path is known", ErrUnreachable)
	}
	return v.awaitRoute(ctx)
}

// rereadDiscovery has the volume's discovery logs read again, without waiting for that.
func (v *Volume) rereadDiscovery() {
	for _, d := range v.discoveryClients {
		d.refresh()
	}
}
