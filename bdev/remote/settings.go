package remote

import "time"

// Target is a controller about to be connected.
type Target struct {
	HostNQN string
	SubNQN  string // nvme.DiscoveryNQN for a discovery service
	Address string // as in the spec or the discovery log
}

// Settings says how to connect to one target. The zero value is the default.
type Settings struct {
	// Interface and Source apply to endpoints that name neither.
	Interface string
	Source    string

	// FenceTime is how long after a controller is given up its writes may
	// still land. Zero derives it from the keep-alive timeout. Set it only for
	// a target that ends a lost controller's commands sooner by itself.
	FenceTime time.Duration
}
