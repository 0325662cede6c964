package nvmf

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"unicode/utf8"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

// MaxNamespaces is the highest NSID. It is small because firmware identifies every NSID in turn.
const MaxNamespaces = 64

// Errors of a subsystem's methods.
var (
	ErrNamespaceExists = errors.New("namespace exists")
	ErrNoNamespace     = errors.New("no such namespace")
	ErrClosed          = errors.New("subsystem is closed")
)

// SubsystemConfig names a subsystem. Only NQN is required.
type SubsystemConfig struct {
	NQN      string
	Serial   string // up to 20 ASCII characters; default: derived from NQN
	Model    string // up to 40
	Firmware string // up to 8

	// ControllerID, if set, is the CNTLID of a controller on PCIe.
	ControllerID uint16
	// Reservations lets hosts on a fabric reserve namespaces. It is for a subsystem that is its disks' only way in.
	Reservations bool
}

// Subsystem is a set of namespaces, and the controllers that show them to hosts.
type Subsystem struct {
	config     SubsystemConfig
	namespaces [MaxNamespaces]atomic.Pointer[namespace]

	changing sync.Mutex // held while namespaces are added or removed; no poller takes it
	closed   bool

	mu          sync.Mutex // never held across a wait
	controllers map[*Controller]struct{}
	groups      map[*poller.Poller]*group
}

// NewSubsystem returns a subsystem with no namespaces.
func NewSubsystem(config SubsystemConfig) (*Subsystem, error) {
	if err := CheckNQN(config.NQN); err != nil {
		return nil, err
	}
	digest := sha256.Sum256([]byte(config.NQN))
	config.Serial = cmp.Or(config.Serial, strings.ToUpper(hex.EncodeToString(digest[:10])))
	config.Model = cmp.Or(config.Model, "npid")
	config.Firmware = cmp.Or(config.Firmware, "1.0")
	err := errors.Join( // SN, MN and FR (NVMe 1.4, 5.15.2.2)
		checkASCII("serial number", config.Serial, 20),
		checkASCII("model", config.Model, 40),
		checkASCII("firmware revision", config.Firmware, 8))
	if err != nil {
		return nil, err
	}
	return &Subsystem{
		config:      config,
		controllers: make(map[*Controller]struct{}),
		groups:      make(map[*poller.Poller]*group),
	}, nil
}

// CheckNQN says why name cannot be an NVMe qualified name (NVMe 2.1, 4.7), or returns nil.
func CheckNQN(name string) error {
	switch {
	case len(name) > nvme.MaxNQNBytes:
		return fmt.Errorf("NQN has %d bytes, more than %d", len(name), nvme.MaxNQNBytes)
	case !strings.HasPrefix(name, "nqn."):
		return fmt.Errorf("NQN %q does not start with \"nqn.\"", name)
	case !utf8.ValidString(name) || strings.ContainsFunc(name, func(r rune) bool { return r <= ' ' }):
		return fmt.Errorf("NQN %q has a space, a control character or invalid UTF-8", name)
	}
	return nil
}

func checkASCII(what, text string, limit int) error {
	if len(text) > limit || strings.ContainsFunc(text, func(r rune) bool { return r < ' ' || r > '~' }) {
		return fmt.Errorf("%s %q is not at most %d printable ASCII characters", what, text, limit)
	}
	return nil
}

// NQN is the subsystem's name.
func (s *Subsystem) NQN() string { return s.config.NQN }

// Serial is the serial number that hosts see.
func (s *Subsystem) Serial() string { return s.config.Serial }

func (s *Subsystem) isDiscovery() bool { return s.config.NQN == nvme.DiscoveryNQN }

// validNSID reports whether nsid is from 1 to NN (NVMe 1.4, 6.1).
func validNSID(nsid uint32) bool { return nsid-1 < MaxNamespaces }

// namespace returns nil unless nsid is active.
func (s *Subsystem) namespace(nsid uint32) *namespace {
	if !validNSID(nsid) {
		return nil
	}
	return s.namespaces[nsid-1].Load()
}

func (s *Subsystem) active() []*namespace {
	var active []*namespace
	for i := range s.namespaces {
		if ns := s.namespaces[i].Load(); ns != nil {
			active = append(active, ns)
		}
	}
	return active
}

// AddNamespace shows device to hosts, with id as its UUID and NGUID. No poller may call it.
func (s *Subsystem) AddNamespace(nsid uint32, id [16]byte, device bdev.Device) error {
	return s.AddDisk(nsid, id, bdev.NewDisk(device, bdev.DiskOptions{}))
}

// AddDisk is AddNamespace for a disk that the caller made. Removing the namespace closes the disk.
func (s *Subsystem) AddDisk(nsid uint32, id [16]byte, disk *bdev.Disk) error {
	return s.AddDiskAs(nsid, id, Identifiers{}, disk)
}

// Identifiers are what a host knows a namespace by. A UUID or NGUID of zero stands for the namespace's id.
type Identifiers struct {
	UUID, NGUID [16]byte
	EUI64       [8]byte // zero for none
}

// AddDiskAs is AddDisk with identifiers that the caller chose, and must keep unique.
func (s *Subsystem) AddDiskAs(nsid uint32, id [16]byte, shown Identifiers, disk *bdev.Disk) error {
	shown.UUID, shown.NGUID = cmp.Or(shown.UUID, id), cmp.Or(shown.NGUID, id)
	s.changing.Lock()
	defer s.changing.Unlock()
	switch {
	case s.closed:
		return ErrClosed
	case !validNSID(nsid):
		return fmt.Errorf("NSID %d is not between 1 and %d", nsid, MaxNamespaces)
	case id == [16]byte{}: // An NGUID of zero means that there is none (NVMe 1.4, 5.15.2.1).
		return errors.New("a namespace's UUID cannot be all zeroes")
	}
	for _, other := range s.active() {
		if other.nsid == nsid || other.id == id {
			return fmt.Errorf("%w: NSID %d, with UUID %x", ErrNamespaceExists, other.nsid, other.id)
		}
	}
	ns := &namespace{nsid: nsid, id: id, shown: shown, disk: disk}
	if s.config.Reservations {
		ns.reservations = newReservations()
	}
	if target := disk.Reservations(); target != nil {
		ns.proxy = s.newProxy(ns, target)
	}
	s.namespaces[nsid-1].Store(ns)
	s.notify(1 << (nsid - 1))
	return nil
}

// RemoveNamespace fails the namespace's commands and closes its disk,
// without waiting for the network. The caller then closes the device. No poller may call it.
func (s *Subsystem) RemoveNamespace(nsid uint32) error {
	s.changing.Lock()
	defer s.changing.Unlock()
	if s.namespace(nsid) == nil {
		return fmt.Errorf("%w: NSID %d", ErrNoNamespace, nsid)
	}
	s.deactivate(nsid)
	s.notify(1 << (nsid - 1))
	return nil
}

func (s *Subsystem) deactivate(nsid uint32) {
	ns := s.namespaces[nsid-1].Swap(nil)
	for _, g := range s.allGroups() {
		g.poller.Post(func() { g.channels[nsid-1] = channel{} })
	}
	if ns.proxy != nil {
		ns.proxy.stop()
	}
	ns.disk.Close()
}

// NamespaceChanged rereads the device's Info, and tells hosts of a new size or
// new health. Any goroutine may call it, and it does not wait.
func (s *Subsystem) NamespaceChanged(nsid uint32) {
	if ns := s.namespace(nsid); ns != nil {
		ns.disk.Refresh()
		s.notify(0)
	}
}

// notify has each controller look for changes, and count those in the mask as changed in any case.
func (s *Subsystem) notify(changed namespaceSet) {
	for _, c := range s.allControllers() {
		c.home.Post(func() { c.noticeChanges(changed) })
	}
}

// Close removes every namespace, and closes no device. Hosts get no event, so
// that a successor can take a controller over as it was. No poller may call it.
func (s *Subsystem) Close() {
	s.changing.Lock()
	defer s.changing.Unlock()
	s.closed = true
	for _, ns := range s.active() {
		s.deactivate(ns.nsid)
	}
}

func (s *Subsystem) groupOn(p *poller.Poller) *group {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.groups[p] == nil {
		s.groups[p] = &group{subsystem: s, poller: p}
	}
	return s.groups[p]
}

func (s *Subsystem) allControllers() []*Controller {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.controllers))
}

func (s *Subsystem) allGroups() []*group {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.groups))
}
