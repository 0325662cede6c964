package remote

import "fmt"

// Status describes a volume at one moment.
type Status struct {
	State     State
	Err       error // why the volume is not online
	Paths     []PathStatus
	Discovery []DiscoveryStatus
	Fences    int // writes that may still land
	Counters
}

// State sums up a volume's paths.
type State string

// The states of a volume.
const (
	Connecting State = "connecting" // no path takes I/O, but one is about to
	Online     State = "online"
	Degraded   State = "degraded" // some path works, and some has failed
	Offline    State = "offline"  // no path takes I/O
	Lost       State = "lost"     // another host has taken an exclusive volume, whose I/O fails for good
)

// Counters count from Attach or Restore.
type Counters struct {
	Retries      uint64 // commands sent again
	Timeouts     uint64 // requests failed after Spec.IOTimeout
	DigestErrors uint64 // bad data digests, in either direction
	FencedWrites uint64
	// UnflushedLosses counts the controllers that went away after acknowledging
	// writes that no flush had covered. A target that lost power lost those.
	UnflushedLosses uint64
}

// PathStatus describes one path of a volume.
type PathStatus struct {
	Endpoint
	Discovered bool
	Draining   bool // an Update has taken it away, and it goes once its commands have ended
	State      PathState
	ANA        ANAState // while the path is live
	NSID       uint32   // likewise
	Err        error    // the last failure, kept after it is over
	Reconnects uint64   // of the connection, which volumes may share

	// These are set while the path is live.
	Traffic    PathTraffic
	Negotiated Negotiated
}

// PathState is how far a path has come.
type PathState string

// The states of a path.
const (
	PathConnecting PathState = "connecting" // for the first time, or checking the namespace
	PathLive       PathState = "live"
	PathDown       PathState = "down"    // it is being retried
	PathRefused    PathState = "refused" // connected, but the namespace is missing or is another
)

// DiscoveryStatus describes the connection to one discovery service.
type DiscoveryStatus struct {
	Endpoint
	Connected bool
	Err       error // the last failure, kept after it is over
}

// ANAState is a namespace's Asymmetric Namespace Access state on one
// controller. A controller without ANA counts as optimized.
type ANAState uint8

// The states, with the specification's values (NVMe 1.4, 8.20).
const (
	ANAOptimized      ANAState = 0x1
	ANANonOptimized   ANAState = 0x2
	ANAInaccessible   ANAState = 0x3
	ANAPersistentLoss ANAState = 0x4
	ANAChange         ANAState = 0xf
)

func (s ANAState) String() string {
	switch s {
	case ANAOptimized:
		return "optimized"
	case ANANonOptimized:
		return "non-optimized"
	case ANAInaccessible:
		return "inaccessible"
	case ANAPersistentLoss:
		return "persistent-loss"
	case ANAChange:
		return "change"
	default:
		return "unknown"
	}
}

func (s ANAState) usable() bool { return s == ANAOptimized || s == ANANonOptimized }

// Status describes the volume now. It waits for no poller and no target.
func (v *Volume) Status() Status {
	status := Status{Fences: int(v.fences.count.Load()), Counters: Counters{
		Retries:         v.counters.retries.Load(),
		Timeouts:        v.counters.timeouts.Load(),
		DigestErrors:    v.counters.digestErrors.Load(),
		FencedWrites:    v.counters.fencedWrites.Load(),
		UnflushedLosses: v.counters.unflushedLosses.Load(),
	}}
	v.fabric.mu.Lock()
	defer v.fabric.mu.Unlock()
	for _, vp := range v.volumePaths {
		status.Paths = append(status.Paths, vp.status())
	}
	for _, d := range v.discoveryClients {
		for _, s := range d.services {
			status.Discovery = append(status.Discovery, DiscoveryStatus{s.key.endpoint, s.connected, s.err})
		}
	}
	status.State, status.Err = summarize(status.Paths)
	if len(status.Paths) == 0 {
		status.State, status.Err = Offline, errNoPath
	}
	if twin := v.fabric.openAs(&v.identity, v.spec.ID); twin != nil && !twin.closed && status.State == Online {
		status.State, status.Err = Degraded, fmt.Errorf("its namespace is also attached as volume %s; detach one of them", twin)
	}
	if v.keeper != nil {
		v.keeper.amend(&status)
	}
	status.Paths = append(status.Paths, v.drainingPaths()...)
	return status
}

func (vp *volumePath) status() PathStatus {
	p := vp.path
	status := PathStatus{
		Endpoint: p.key.endpoint, Discovered: vp.discovered(),
		State: PathConnecting, Err: p.err, Reconnects: max(p.sessions, 1) - 1,
	}
	switch {
	case vp.route != nil:
		status.State, status.ANA, status.NSID = PathLive, vp.route.state(), vp.route.nsid
		status.Traffic, status.Negotiated = vp.volume.traffic(vp.route), vp.route.session.negotiated()
	case vp.refusal != nil:
		status.State, status.Err = PathRefused, vp.refusal
	case p.err != nil && p.session == nil:
		status.State = PathDown
	}
	return status
}

func summarize(paths []PathStatus) (State, error) {
	var failures []error
	var working, connecting, standby int
	for _, p := range paths {
		switch {
		case p.State == PathConnecting:
			connecting++
		case p.State != PathLive:
			failures = append(failures, p.Err)
		case p.ANA.usable():
			working++
		default:
			standby++
		}
	}
	switch {
	case working > 0 && len(failures) == 0:
		return Online, nil
	case working > 0:
		return Degraded, mostRelevant(failures)
	case connecting > 0:
		return Connecting, mostRelevant(failures)
	case standby > 0:
		failures = append(failures, fmt.Errorf("%w: no live path has an ANA state that allows I/O", ErrUnreachable))
	}
	return Offline, mostRelevant(failures)
}
