package model

import (
	"cmp"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"github.com/google/uuid"
	"google.golang.org/protobuf/proto"

	"github.com/npid-project/npid/bdev/remote"
	"github.com/npid-project/npid/crypto"
	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/control/store"
	"github.com/npid-project/npid/nvmf"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

const (
	// DiscoveryPort is the usual port of a discovery service.
	DiscoveryPort = "8009"
	ioPort        = "4420"

	connectionField = "volume.connection"
	encryptionField = "volume.encryption"
)

var (
	layouts = map[npidv1.TweakLayout]crypto.Layout{
		npidv1.TweakLayout_TWEAK_LAYOUT_PLAIN64:            crypto.Plain64,
		npidv1.TweakLayout_TWEAK_LAYOUT_JOIN_NEG_LBA:       crypto.JoinNegLBA,
		npidv1.TweakLayout_TWEAK_LAYOUT_INCR_512_FULL_LBA:  crypto.Incr512FullLBA,
		npidv1.TweakLayout_TWEAK_LAYOUT_INCR_512_UPPER_LBA: crypto.Incr512UpperLBA,
		npidv1.TweakLayout_TWEAK_LAYOUT_SPDK_SOFTWARE:      crypto.SPDKSoftware,
	}
	policies = map[npidv1.MultipathPolicy]remote.Policy{
		npidv1.MultipathPolicy_MULTIPATH_POLICY_FAILOVER:          remote.Failover,
		npidv1.MultipathPolicy_MULTIPATH_POLICY_ROUND_ROBIN:       remote.RoundRobin,
		npidv1.MultipathPolicy_MULTIPATH_POLICY_LEAST_QUEUE_DEPTH: remote.LeastQueueDepth,
		npidv1.MultipathPolicy_MULTIPATH_POLICY_LATENCY:           remote.LeastLatency,
	}
	storageNames = map[npidv1.KeyStorage]string{
		npidv1.KeyStorage_KEY_STORAGE_WRAPPED: config.StorageWrapped,
		npidv1.KeyStorage_KEY_STORAGE_NONE:    config.StorageNone,
	}
)

// Attachment is a checked request for a volume.
type Attachment struct {
	// NSID is the volume's place on its device. If it is zero, the model chooses.
	NSID uint32
	// KeepSettings lets a repeated request differ in all but its encryption. The volume only gains the request's
	// new discovery endpoints.
	KeepSettings bool
	// Origin, if set, is the object that the volume is for.
	Origin string
	// Shown and Limits are optional too, and only for a new volume.
	Shown  store.Identifiers
	Limits *npidv1.Limits
	// Labels and SecretFiles are added to those that the volume has.
	Labels, SecretFiles map[string]string

	id      uuid.UUID
	spec    *npidv1.VolumeSpec // with the defaults, and without the secrets
	asked   *npidv1.VolumeSpec // with neither
	secrets store.Secrets
	pin     string        // how the key's check value must start
	luks    *npidv1.Luks2 // how to format, if it is a LUKS2 volume
	credentials

	overwritten        bool // It is a move's destination.
	takeOver, incoming bool
	hostID             uuid.UUID // if it is shared
}

func (a *Attachment) hasAddress() bool {
	return len(a.spec.Connection.Discovery)+len(a.spec.Connection.Paths) > 0
}

// RequireAddress refuses a request that could only repeat an earlier one.
func (a *Attachment) RequireAddress() error {
	if !a.hasAddress() {
		return Invalidf(connectionField, "needs discovery or paths")
	}
	return nil
}

// ParseID reads a volume's id.
func ParseID(field, text string) (uuid.UUID, error) {
	id, err := uuid.Parse(trimIDPrefix(text))
	if err != nil || id == uuid.Nil {
		return id, Invalidf(field, "want a UUID such as 6f1c0a52-3b7e-4d19-9a44-0c5e8d2b7f31, and not all zeroes")
	}
	return id, nil
}

// NewAttachment checks a request, and fills in the defaults.
func (m *Model) NewAttachment(request *npidv1.VolumeSpec) (*Attachment, error) {
	id, err := ParseID("volume.id", request.GetId())
	if err != nil {
		return nil, err
	}
	spec := proto.CloneOf(request)
	spec.Id = id.String()
	spec.Connection = cmp.Or(spec.Connection, new(npidv1.Connection))
	if err := cmp.Or(
		completeRemoteID(spec),
		completeAddresses(connectionField+".discovery", spec.Connection.Discovery, DiscoveryPort),
		completeAddresses(connectionField+".paths", spec.Connection.Paths, ioPort)); err != nil {
		return nil, err
	}
	a := &Attachment{id: id, spec: spec, secrets: takeSecrets(spec)}
	if a.pin, err = takePin(spec.Encryption); err != nil {
		return nil, err
	}
	a.asked = proto.CloneOf(spec)
	spec.Deallocate = cmp.Or(spec.Deallocate, new(m.config.Volumes.Deallocate))
	if err := cmp.Or(checkShared(a.asked), checkCompress(spec), m.completeExclusive(a), m.completeConnection(spec.Connection), m.completeEncryption(spec.Encryption)); err != nil {
		return nil, err
	}
	if isLUKS(spec) {
		return a, m.acceptLUKS(a)
	}
	if spec.Encryption.GetKeyRef() != "" {
		return a, m.acceptKeyRef(a)
	}
	a.credentials, err = parseSecrets(spec, a.secrets)
	return a, err
}

func (m *Model) completeConnection(c *npidv1.Connection) error {
	switch {
	case !known(policies, c.Multipath):
		return Invalidf(connectionField+".multipath", "%d is unknown", c.Multipath)
	case len(c.Paths) > 0 && c.Subnqn == "":
		return Invalidf(connectionField+".subnqn", "is needed with direct paths")
	}
	c.Hostnqn = cmp.Or(c.Hostnqn, m.hostNQN)
	c.Multipath = cmp.Or(c.Multipath, enumFor(policies, m.config.Volumes.Multipath))
	return CheckNQNs(connectionField, c.Hostnqn, c.Subnqn)
}

// CheckNQNs checks those that are not empty.
func CheckNQNs(field, hostNQN, subNQN string) error {
	if err := nvmf.CheckNQN(hostNQN); err != nil && hostNQN != "" {
		return Invalidf(field+".hostnqn", "%v", err)
	}
	if err := nvmf.CheckNQN(subNQN); err != nil && subNQN != "" {
		return Invalidf(field+".subnqn", "%v", err)
	}
	return nil
}

// completeAddresses adds the usual port where there is none.
func completeAddresses(field string, addresses []string, usualPort string) error {
	for i, text := range addresses {
		host, port, err := net.SplitHostPort(text)
		if err != nil {
			host, port = strings.Trim(text, "[]"), usualPort
		}
		_, notIP := netip.ParseAddr(host)
		number, err := strconv.ParseUint(port, 10, 16)
		if err != nil || number == 0 || host == "" || len(host) > 253 || notIP != nil && strings.ContainsAny(host, ":/ ,") {
			return Invalidf(field, "%.64q is not host:port", text)
		}
		addresses[i] = net.JoinHostPort(host, strconv.Itoa(int(number)))
	}
	return nil
}

func (m *Model) completeEncryption(e *npidv1.Encryption) error {
	switch {
	case e == nil:
		return nil
	case !known(layouts, e.Layout):
		return Invalidf(encryptionField+".layout", "%d is unknown", e.Layout)
	case !known(storageNames, e.KeyStorage):
		return Invalidf(encryptionField+".key_storage", "%d is unknown", e.KeyStorage)
	}
	e.Layout = cmp.Or(e.Layout, enumFor(layouts, m.config.Volumes.Layout))
	e.KeyStorage = cmp.Or(e.KeyStorage, enumFor(storageNames, m.config.Keys.Storage))
	return nil
}

// TweakLayout returns the name that a spec has for a layout.
func TweakLayout(layout crypto.Layout) npidv1.TweakLayout { return enumFor(layouts, layout) }
