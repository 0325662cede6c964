package tcp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"slices"
	"time"

	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvme/auth"
)

const (
	defaultKeepAlive      = 5 * time.Second
	defaultAdminTimeout   = 5 * time.Second
	defaultCommandTimeout = 10 * time.Second
	defaultQueueDepth     = 128

	// maxQueueDepth leaves six bits of a command id for its generation.
	maxQueueDepth = 1023
	// maxTransferBytes is the most data in one I/O command.
	maxTransferBytes = 128 << 10
)

// Options says where to connect and how. Address and the two names are required.
type Options struct {
	Address string // host:port
	SubNQN  string
	HostNQN string
	HostID  [16]byte

	HeaderDigest DigestPolicy
	DataDigest   DigestPolicy

	// KeepAlive is the keep-alive timeout to ask for; 5 s by default. A target is given up when a Keep Alive has
	// gone unanswered for Info.KeepAlive, or unacknowledged by its TCP for this long.
	KeepAlive time.Duration
	// AdminTimeout limits each step of connecting, and a discovery controller's commands; 5 s by default.
	AdminTimeout time.Duration
	// CommandTimeout is how long the target's TCP may acknowledge nothing on an I/O connection; 10 s by default.
	// A command that is merely slow has no limit.
	CommandTimeout time.Duration

	Queues     int    // I/O queues to ask for; 1 by default
	QueueDepth int    // commands outstanding on each, if the target allows; 128 by default
	Notices    uint32 // nvme.Notice bits, and SMART warnings in the low byte, for Controller.Events

	// Dial opens each connection; net.Dialer by default. What it returns for
	// an I/O queue must be a syscall.Conn or a Detacher.
	Dial func(ctx context.Context, network, address string) (net.Conn, error)

	Auth *auth.CHAP // answers a target that asks for DH-HMAC-CHAP
	TLS  *auth.TLS  // if set, every connection uses TLS or fails

	noKeepAliveTimer bool // see Connect
}

// complete validates the options and fills in the defaults.
func (o *Options) complete() error {
	o.KeepAlive = cmp.Or(o.KeepAlive, defaultKeepAlive)
	o.AdminTimeout = cmp.Or(o.AdminTimeout, defaultAdminTimeout)
	o.CommandTimeout = cmp.Or(o.CommandTimeout, defaultCommandTimeout)
	o.Queues = cmp.Or(o.Queues, 1)
	o.QueueDepth = min(cmp.Or(o.QueueDepth, defaultQueueDepth), maxQueueDepth)
	if o.Dial == nil {
		o.Dial = new(net.Dialer).DialContext
	}
	switch {
	case o.HostNQN == "" || len(o.HostNQN) > nvme.MaxNQNBytes:
		return fmt.Errorf("the host NQN must be 1 to %d bytes long", nvme.MaxNQNBytes)
	case o.SubNQN == "" || len(o.SubNQN) > nvme.MaxNQNBytes:
		return fmt.Errorf("the subsystem NQN must be 1 to %d bytes long", nvme.MaxNQNBytes)
	case o.KeepAlive < time.Millisecond || o.KeepAlive.Milliseconds() > math.MaxUint32:
		return fmt.Errorf("a keep-alive timeout of %v is out of range", o.KeepAlive)
	case o.AdminTimeout < 0 || o.CommandTimeout < 0 || o.QueueDepth < 0:
		return errors.New("timeouts and the queue depth must not be negative")
	case o.Queues < 0 || o.Queues > math.MaxUint16:
		return fmt.Errorf("%d I/O queues are out of range", o.Queues)
	case o.Auth != nil:
		return o.Auth.Validate()
	}
	return nil
}

// DigestPolicy says whether to use a digest.
type DigestPolicy uint8

// The policies.
const (
	DigestRequired  DigestPolicy = iota // refuse a target that declines it
	DigestPreferred                     // go on without it if the target declines
	DigestOff
)

var digestPolicyNames = []string{"required", "preferred", "off"}

func (p DigestPolicy) String() string { return nameOf(digestPolicyNames, uint8(p)) }

// MarshalText returns the policy's name.
func (p DigestPolicy) MarshalText() ([]byte, error) { return []byte(p.String()), nil }

// UnmarshalText accepts required, preferred and off.
func (p *DigestPolicy) UnmarshalText(text []byte) error {
	index := slices.Index(digestPolicyNames, string(text))
	if index < 0 {
		return fmt.Errorf("digest policy %q is not required, preferred or off", text)
	}
	*p = DigestPolicy(index)
	return nil
}

func nameOf(names []string, value uint8) string {
	if int(value) >= len(names) {
		return fmt.Sprint(value)
	}
	return names[value]
}
