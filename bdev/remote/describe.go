package remote

import (
	"cmp"
	"slices"
)

// speaks reports whether the host may be told what this path says of the volume. A standby may be out of date, and
// so may whatever it said before it took over.
func (vp *volumePath) speaks() bool { return vp.usable() && vp.checked }

// setANA records the state of the path's route, and reports whether it has changed.
func (vp *volumePath) setANA(state ANAState) bool {
	was := ANAState(vp.route.ana.Swap(uint32(state)))
	if was != 0 && !was.usable() && state.usable() {
		vp.checked = false
		vp.path.work.raise()
	}
	return was != state
}

// describe brings the identity up to date with the paths that speak for the volume. With none, it stays as it was.
func (v *Volume) describe() {
	id := &v.identity
	speakers := slices.DeleteFunc(slices.Concat(v.volumePaths, v.retired), func(vp *volumePath) bool { return !vp.speaks() })
	if len(speakers) == 0 {
		return
	}
	best := slices.MinFunc(speakers, func(a, b *volumePath) int { return cmp.Compare(a.route.state(), b.route.state()) })
	id.NSID, id.Geometry = best.namespace.nsid, best.namespace.geometry
	if v.sharing != nil {
		id.ReservationCapabilities = best.namespace.rescap
		v.sharing.capabilities.Store(uint32(best.namespace.rescap))
	}
	id.ReadOnly, id.WriteZeroes, id.Deallocate, id.CompareAndWrite = true, false, false, best.namespace.fusedBlocks
	id.WriteCache = id.WriteCache && !v.provisional // A cache that was seen once may still hold writes.
	for _, vp := range speakers {
		s, ns := vp.route.session, vp.namespace
		id.ReadOnly = id.ReadOnly && (ns.readOnly || vp.route.state() != best.route.state())
		id.WriteCache, id.WriteZeroes, id.Deallocate = id.WriteCache || s.writeCache, id.WriteZeroes || s.writeZeroes, id.Deallocate || s.deallocate
		// A write may take any of these paths.
		id.CompareAndWrite = min(id.CompareAndWrite, ns.fusedBlocks)
		id.Geometry.AtomicWrite = min(id.Geometry.AtomicWrite, ns.geometry.AtomicWrite, vp.route.maxBlocks)
		if ns.geometry.AtomicBoundary != id.Geometry.AtomicBoundary {
			id.Geometry.AtomicWrite = 0
		}
	}
	v.resize(speakers)
	v.provisional = false
}

// resize follows the largest size that a speaker gives. A smaller one may come from a target head that missed a
// resize, so it counts only from a path that has given the present size, or when all paths agree.
func (v *Volume) resize(speakers []*volumePath) {
	id := &v.identity
	blocks := slices.MaxFunc(speakers, func(a, b *volumePath) int { return cmp.Compare(a.namespace.blocks, b.namespace.blocks) }).namespace.blocks
	witness := func(vp *volumePath) bool { return vp.agreedBlocks == id.Blocks }
	dissents := func(vp *volumePath) bool {
		return vp.refusal == nil && (vp.namespace == nil || vp.namespace.blocks != blocks)
	}
	if blocks > id.Blocks || blocks < id.Blocks &&
		(v.provisional || slices.ContainsFunc(speakers, witness) || !slices.ContainsFunc(v.volumePaths, dissents)) {
		id.Blocks = blocks
	}
	for _, vp := range speakers {
		if vp.namespace.blocks == id.Blocks {
			vp.agreedBlocks = id.Blocks
		}
	}
}
