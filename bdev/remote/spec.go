package remote

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
)

// Why a volume cannot be attached or reached. Errors wrap these, and say more.
var (
	ErrInvalid        = errors.New("invalid volume parameters")
	ErrInUse          = errors.New("volume is already open, or still closing")
	ErrNotFound       = errors.New("volume not found")
	ErrWrongSubsystem = errors.New("volume is in another subsystem")
	ErrUnreachable    = errors.New("target unreachable")
	ErrAuthentication = errors.New("access refused")
	ErrUnsupported    = errors.New("namespace cannot be served")
	ErrChanged        = errors.New("namespace is not the one that was attached")
)

// Spec says where to find a volume, and how to use it.
type Spec struct {
	ID      [16]byte // the namespace's NGUID or UUID
	HostNQN string
	SubNQN  string // may be empty if there are no Paths

	Discovery []Endpoint // discovery services, whose logs give paths
	Paths     []Endpoint // paths that need no discovery
	Disabled  []Endpoint // paths of either kind that are not to be connected

	Policy Policy
	// IOTimeout is how long a request with no Deadline may take before it fails with a status
	// that the host may retry. The default is DefaultIOTimeout.
	IOTimeout time.Duration
	// WriteThrough completes a write only after a flush, so that a target which
	// loses its cache loses nothing that was acknowledged.
	WriteThrough bool
	// FlushInterval, if set, is how long after a write the target is flushed if the host has not done so.
	FlushInterval time.Duration
	// FailFlushAfterLoss makes the next flush fail if a controller with unflushed writes is lost.
	FailFlushAfterLoss bool
	// Reader, if set, is a name of its own for a volume that is shared or will only be read. Such a volume can be open beside others with its ID.
	Reader [16]byte `json:"-"`
	// Exclusive, if set, reserves the volume at its target.
	Exclusive *Exclusive `json:"-"`
	// SharedAs, if set, is a host identifier for the volume's connections, under which [Volume.Reservations] acts.
	SharedAs [16]byte `json:"-"`
	// Intents, if set, carries write fences from one process to the next.
	Intents Intents `json:"-"`

	// Settings, if set, replaces Config.Settings for this volume. Volumes
	// share a connection only if their settings for it are equal.
	Settings func(Target) Settings `json:"-"`
	// Changed is called after the volume's Info, Identity or paths change, from
	// a goroutine of its own, one call at a time. A call may outlast Close.
	Changed func(*Volume) `json:"-"`
	// Fenced is called when the volume gains its first write fence, before the write in question completes, and
	// when it loses its last. It runs on a poller or under a lock: it must not block or call the volume.
	Fenced func(fenced bool) `json:"-"`
}

// name is what no two open volumes may share.
func (s *Spec) name() [16]byte { return cmp.Or(s.Reader, s.ID) }

func (s *Spec) isShared() bool { return s.SharedAs != [16]byte{} }

// DefaultIOTimeout lies inside the 30 seconds that Linux gives a command.
const DefaultIOTimeout = 27 * time.Second

// Validate reports what is wrong with the spec, if anything, as an ErrInvalid.
func (s *Spec) Validate() error {
	if err := s.check(); err != nil {
		return fmt.Errorf("%w: %w", ErrInvalid, err)
	}
	return nil
}

func (s *Spec) check() error {
	switch {
	case s.ID == [16]byte{}:
		return errors.New("the volume id is all zeroes")
	case s.HostNQN == "":
		return errors.New("the host NQN is empty")
	case len(s.HostNQN) > nvme.MaxNQNBytes || len(s.SubNQN) > nvme.MaxNQNBytes:
		return fmt.Errorf("an NQN is longer than %d bytes", nvme.MaxNQNBytes)
	case len(s.Discovery)+len(s.Paths) == 0:
		return errors.New("there is neither a discovery endpoint nor a path")
	case len(s.Discovery) > maxPaths || len(s.Paths) > maxPaths:
		return fmt.Errorf("there are more than %d discovery endpoints or paths", maxPaths)
	case len(s.Paths) > 0 && s.SubNQN == "":
		return errors.New("a direct path needs the subsystem NQN")
	case int(s.Policy) >= len(policyNames):
		return fmt.Errorf("there is no multipath policy %d", s.Policy)
	case s.Exclusive != nil && s.isShared():
		return errors.New("the volume is both exclusive and shared")
	case s.IOTimeout < 0:
		return errors.New("the I/O timeout is negative")
	case s.FlushInterval < 0:
		return errors.New("the flush interval is negative")
	}
	for _, endpoint := range slices.Concat(s.Discovery, s.Paths) {
		if err := endpoint.check(); err != nil {
			return err
		}
	}
	return nil
}

// maxPaths bounds the paths of one volume, and the services behind one discovery endpoint.
const maxPaths = 32

// Endpoint is a target's address, and the local interface or address from which to reach it.
type Endpoint struct {
	Address   string `json:"address"`             // host:port; a name is resolved at each connect
	Interface string `json:"interface,omitempty"` // the only interface to use
	Source    string `json:"source,omitempty"`    // the local IP address to use
}

// Name describes the endpoint, with its interface and source. It is not called String, because a struct that
// embeds an Endpoint would then print without its other fields.
func (e Endpoint) Name() string {
	text := e.Address
	if e.Interface != "" {
		text += " via " + e.Interface
	}
	if e.Source != "" {
		text += " from " + e.Source
	}
	return text
}

func (e Endpoint) check() error {
	host, port, err := net.SplitHostPort(e.Address)
	if number, badPort := strconv.ParseUint(port, 10, 16); err != nil || host == "" || badPort != nil || number == 0 {
		return fmt.Errorf("address %q is not host:port", e.Address)
	}
	if _, err := netip.ParseAddr(e.Source); err != nil && e.Source != "" {
		return fmt.Errorf("source %q is not an IP address", e.Source)
	}
	return nil
}

// canonical gives one spelling to each address, so that equal endpoints share a connection.
func (e Endpoint) canonical() Endpoint {
	if address, err := netip.ParseAddrPort(e.Address); err == nil {
		e.Address = netip.AddrPortFrom(address.Addr().Unmap(), address.Port()).String()
	} else {
		e.Address = strings.ToLower(e.Address)
	}
	return e
}

// Policy chooses among a volume's best paths: the ANA optimized ones, or failing those the others.
type Policy uint8

// The policies.
const (
	Failover        Policy = iota // stay on one path while it is among the best
	RoundRobin                    // take them in turn
	LeastQueueDepth               // take the one with the fewest commands from this poller
	LeastLatency                  // take the one that answers this poller soonest
)

var policyNames = [...]string{"failover", "round-robin", "least-queue-depth", "latency"}

func (p Policy) String() string {
	if int(p) >= len(policyNames) {
		return "policy " + strconv.Itoa(int(p))
	}
	return policyNames[p]
}

// MarshalText implements encoding.TextMarshaler.
func (p Policy) MarshalText() ([]byte, error) { return []byte(p.String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (p *Policy) UnmarshalText(text []byte) error {
	index := slices.Index(policyNames[:], string(text))
	if index < 0 {
		return fmt.Errorf("multipath policy %q is not one of %s", text, strings.Join(policyNames[:], ", "))
	}
	*p = Policy(index)
	return nil
}

// Identity is what Restore needs to know of a volume that was attached. Store
// it, and store it again when it changes.
type Identity struct {
	SubNQN string `json:"subnqn"`

	// A namespace that differs in one of these is refused.
	NGUID      [16]byte `json:"nguid"`
	UUID       [16]byte `json:"uuid"`
	EUI64      [8]byte  `json:"eui64"`
	BlockBytes int      `json:"block_bytes"`

	// These keep a copy of the target from becoming a path.
	Serial   string     `json:"serial,omitempty"`   // of the subsystem
	Admitted []Endpoint `json:"admitted,omitempty"` // the paths found to be in it, oldest first
	Excluded []Endpoint `json:"excluded,omitempty"` // those found not to be, in spite of their serial number

	Claim Claim `json:"claim,omitzero"` // of an exclusive volume
	// ReservationCapabilities is a shared volume's RESCAP, as last seen.
	ReservationCapabilities uint8 `json:"rescap,omitempty"`

	// The rest is as last seen.
	NSID            uint32        `json:"nsid"`
	Blocks          uint64        `json:"blocks"`
	Geometry        bdev.Geometry `json:"geometry,omitzero"`
	ReadOnly        bool          `json:"read_only"`
	WriteCache      bool          `json:"write_cache"`
	WriteZeroes     bool          `json:"write_zeroes"`
	Deallocate      bool          `json:"deallocate"`
	CompareAndWrite uint32        `json:"compare_and_write,omitempty"` // as in bdev.Info
	FenceTime       time.Duration `json:"fence_time"`                  // the longest of any path
	Discovered      []Endpoint    `json:"discovered"`                  // tried while discovery is down
}
