package remote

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
	Connecting State = "connecting" // no path has worked or failed yet
	Online     State = "online"
	Degraded   State = "degraded" // some path works, and some has failed
	Offline    State = "offline"  // no path takes I/O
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
	State      PathState
	ANA        ANAState // while the path is live
	NSID       uint32   // likewise
	Err        error    // the last failure, kept after it is over
	Reconnects uint64   // of the connection, which volumes may share
}

// PathState is how far a path has come.
type PathState string

// The states of a path.
const (
	PathConnecting PathState = "connecting" // and has not failed yet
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

// The states, with the specification's values.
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
