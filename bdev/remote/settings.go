package remote

import (
	"time"

	"github.com/npid-project/npid/nvme/auth"
	"github.com/npid-project/npid/tcp"
)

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
	// HostID is derived from the host NQN if it is zero.
	HostID [16]byte

	// FenceTime is how long after a controller is given up its writes may
	// still land. Zero derives it from the keep-alive timeout. Set it only for
	// a target that ends a lost controller's commands sooner by itself.
	FenceTime time.Duration

	// TrustPaths admits a path whose subsystem looks unrelated to the volume's: it has another serial number, the
	// same controller id, or an unshared namespace. Set it only for targets that share their storage.
	TrustPaths bool

	// The rest are as in tcp.Options.
	HeaderDigest   tcp.DigestPolicy
	DataDigest     tcp.DigestPolicy
	KeepAlive      time.Duration
	AdminTimeout   time.Duration
	CommandTimeout time.Duration
	QueueDepth     int
	Auth           *auth.CHAP
	TLS            *auth.TLS

	hostPrefix hostPrefix // if set, each session has a host identifier of its own
	shared     bool       // its volumes are shared, so their hosts want reservation notifications
}

// authenticatesTarget reports whether a connection fails unless the target shows that it has a key.
func (s *Settings) authenticatesTarget() bool {
	return s.TLS != nil || s.Auth != nil && s.Auth.TwoWay()
}

// fenceTime is how long a controller may go on writing after our last message (NVMe 2.1, 9.6.2). That is two
// keep-alive timeouts, or three with a traffic-based timer (NVMe 2.1, 3.9.3 and 3.9.4), plus the time that it
// takes to end its commands (CQT).
func (s *Settings) fenceTime(info *tcp.Info) time.Duration {
	if s.FenceTime > 0 {
		return s.FenceTime
	}
	const ctrattTrafficBasedKeepAlive = 1 << 6
	periods := time.Duration(2)
	if info.Identify.CTRATT&ctrattTrafficBasedKeepAlive != 0 {
		periods = 3
	}
	return periods*info.KeepAlive + time.Duration(info.Identify.CQT)*time.Millisecond
}
