package remote

import (
	"slices"
	"time"
)

const (
	maxHints = 1 << 16
	// scanLifetime is how long a subsystem is taken to have no ids but those that a scan saw.
	scanLifetime = 30 * time.Second
)

// hints spare a run of attaches that name no subsystem from each connecting to all. The fabric's mutex guards them.
type hints struct {
	subsystems map[[16]byte][]string // where each id has been seen
	scanned    map[connKey]time.Time // when all of a subsystem's ids were seen; the keys have no endpoint
}

// makeRoom must come before an entry is added. The two maps only make sense together.
func (h *hints) makeRoom() {
	if h.subsystems == nil || len(h.subsystems)+len(h.scanned) >= maxHints {
		*h = hints{map[[16]byte][]string{}, map[connKey]time.Time{}}
	}
}

func (f *Fabric) recordHint(id [16]byte, subNQN string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.hints.makeRoom(); !slices.Contains(f.hints.subsystems[id], subNQN) {
		f.hints.subsystems[id] = append(f.hints.subsystems[id], subNQN)
	}
}

func (f *Fabric) recordScan(key connKey) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.hints.makeRoom()
	f.hints.scanned[connKey{hostNQN: key.hostNQN, subNQN: key.subNQN}] = time.Now()
}

// rulesOut reports whether the volume has been seen, but not by a recent scan of this subsystem.
func (h *hints) rulesOut(spec *Spec, subNQN string) bool {
	seen := h.subsystems[spec.ID]
	return len(seen) > 0 && !slices.Contains(seen, subNQN) &&
		time.Since(h.scanned[connKey{hostNQN: spec.HostNQN, subNQN: subNQN}]) < scanLifetime
}

// seenElsewhere returns a connected subsystem, other than the spec's, that is known to have the volume.
func (f *Fabric) seenElsewhere(spec *Spec) (subNQN string) {
	var sessions []*session
	f.mu.Lock()
	for key, paths := range f.paths {
		for _, p := range paths {
			if p.session != nil && key.hostNQN == spec.HostNQN && key.subNQN != spec.SubNQN {
				sessions = append(sessions, p.session)
			}
		}
	}
	f.mu.Unlock() // A cache takes this mutex under its own.
	for _, s := range sessions {
		if s.namespaceCache.has(spec.ID) {
			return s.path.key.subNQN
		}
	}
	return ""
}
