package sma

import (
	"cmp"
	"encoding/hex"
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
	"github.com/npid-project/npid/nvme/auth"
	"github.com/npid-project/npid/nvmf"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

const (
	discoveryPort = "8009"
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
	}
	storageNames = map[npidv1.KeyStorage]string{
		npidv1.KeyStorage_KEY_STORAGE_WRAPPED: config.StorageWrapped,
		npidv1.KeyStorage_KEY_STORAGE_NONE:    config.StorageNone,
	}
)

// attachment is a checked request for a volume.
type attachment struct {
	id      uuid.UUID
	spec    *npidv1.VolumeSpec // with the defaults, and without the secrets
	secrets store.Secrets
	credentials
	// viaSMA keeps to what SMA's clients expect: a repeat may differ in all but
	// the encryption, and a target that does not answer is INTERNAL.
	viaSMA bool
}

// credentials are a volume's secrets, ready for use.
type credentials struct {
	key        *crypto.Key // nil without encryption
	connection config.Connection
}

func parseID(field, text string) (uuid.UUID, error) {
	id, err := uuid.Parse(strings.TrimSpace(text))
	if err != nil || id == uuid.Nil {
		return id, invalid(field, "want a UUID such as 6f1c0a52-3b7e-4d19-9a44-0c5e8d2b7f31, and not all zeroes")
	}
	return id, nil
}

func (m *Model) newAttachment(request *npidv1.VolumeSpec) (*attachment, error) {
	id, err := parseID("volume.id", request.GetId())
	if err != nil {
		return nil, err
	}
	spec := proto.CloneOf(request)
	spec.Id = id.String()
	spec.Connection = cmp.Or(spec.Connection, new(npidv1.Connection))
	spec.Deallocate = cmp.Or(spec.Deallocate, new(m.config.Volumes.Deallocate))
	if err := cmp.Or(m.completeConnection(spec.Connection), m.completeEncryption(spec.Encryption)); err != nil {
		return nil, err
	}
	a := &attachment{id: id, spec: spec, secrets: takeSecrets(spec)}
	a.credentials, err = parseSecrets(spec, a.secrets)
	return a, err
}

func (m *Model) completeConnection(c *npidv1.Connection) error {
	switch {
	case !known(policies, c.Multipath):
		return invalid(connectionField+".multipath", "%d is unknown", c.Multipath)
	case len(c.Paths) > 0 && c.Subnqn == "":
		return invalid(connectionField+".subnqn", "is needed with direct paths")
	}
	c.Hostnqn = cmp.Or(c.Hostnqn, m.hostNQN)
	c.Multipath = cmp.Or(c.Multipath, enumFor(policies, m.config.Volumes.Multipath))
	return cmp.Or(
		checkNQNs(connectionField, c.Hostnqn, c.Subnqn),
		completeAddresses(connectionField+".discovery", c.Discovery, discoveryPort),
		completeAddresses(connectionField+".paths", c.Paths, ioPort))
}

func checkNQNs(field, hostNQN, subNQN string) error {
	if err := nvmf.CheckNQN(hostNQN); err != nil && hostNQN != "" {
		return invalid(field+".hostnqn", "%v", err)
	}
	if err := nvmf.CheckNQN(subNQN); err != nil && subNQN != "" {
		return invalid(field+".subnqn", "%v", err)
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
			return invalid(field, "%.64q is not host:port", text)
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
		return invalid(encryptionField+".layout", "%d is unknown", e.Layout)
	case !known(storageNames, e.KeyStorage):
		return invalid(encryptionField+".key_storage", "%d is unknown", e.KeyStorage)
	}
	e.Layout = cmp.Or(e.Layout, enumFor(layouts, m.config.Volumes.Layout))
	e.KeyStorage = cmp.Or(e.KeyStorage, enumFor(storageNames, m.config.Keys.Storage))
	return nil
}

// takeSecrets moves them out of spec, which is then safe to store and to show.
func takeSecrets(spec *npidv1.VolumeSpec) (s store.Secrets) {
	if e := spec.Encryption; e != nil {
		s.Key, s.Key2, e.Key = e.Key.GetKey(), e.Key.GetKey2(), nil
	}
	if a := spec.Connection.Authentication; a != nil {
		s.HostSecret, s.ControllerSecret = a.HostSecret, a.ControllerSecret
		a.Reset()
	}
	if t := spec.Connection.Tls; t != nil {
		s.TLSKey, t.Key = t.Key, ""
	}
	return s
}

// parseSecrets fails unless it has every secret that spec calls for, so nothing falls back to plaintext.
func parseSecrets(spec *npidv1.VolumeSpec, secrets store.Secrets) (c credentials, err error) {
	connection := spec.Connection
	c.connection = config.Connection{
		HeaderDigest: connection.HeaderDigest, DataDigest: connection.DataDigest, AllowDeclinedDigests: connection.AllowDeclinedDigests,
	}
	if spec.Encryption != nil {
		c.key, err = parseKey(encryptionField+".key", secrets)
	}
	if err == nil && connection.Authentication != nil {
		c.connection.Auth, err = parseAuth(connectionField+".authentication", secrets)
	}
	if err == nil && connection.Tls != nil {
		c.connection.TLS, err = parseTLS(connectionField+".tls", connection.Tls, secrets.TLSKey)
	}
	return c, err
}

// parseKey's errors quote no part of the keys.
func parseKey(field string, secrets store.Secrets) (*crypto.Key, error) {
	var raw [2][]byte
	for i, name := range []string{"key", "key2"} {
		var err error
		raw[i], err = hex.DecodeString(strings.Trim([]string{secrets.Key, secrets.Key2}[i], "\ufeff \t\r\n"))
		defer clear(raw[i])
		if err != nil || len(raw[i]) != 16 && len(raw[i]) != 32 {
			return nil, invalid(field+"."+name, "want 32 or 64 hexadecimal digits, as text")
		}
	}
	key, err := crypto.NewKey(raw[0], raw[1])
	if err != nil {
		return nil, invalid(field, "%v", err)
	}
	return key, nil
}

func parseAuth(field string, secrets store.Secrets) (_ *config.Auth, err error) {
	chap := new(auth.CHAP)
	if chap.HostSecret, err = auth.ParseSecret(secrets.HostSecret); err != nil {
		return nil, invalid(field+".host_secret", "%v", err)
	}
	if secrets.ControllerSecret != "" {
		if chap.ControllerSecret, err = auth.ParseSecret(secrets.ControllerSecret); err != nil {
			return nil, invalid(field+".controller_secret", "%v", err)
		}
	}
	if err := chap.Validate(); err != nil {
		return nil, invalid(field, "%v", err)
	}
	return &config.Auth{Loaded: chap}, nil
}

func parseTLS(field string, spec *npidv1.Tls, key string) (_ *config.TLS, err error) {
	tls := &auth.TLS{IdentityVersion: int(spec.IdentityVersion), Identity: spec.Identity}
	if spec.LegacyLabels {
		tls.Labels = auth.Legacy
	}
	if tls.Key, err = auth.ParseTLSKey(key); err != nil {
		return nil, invalid(field+".key", "%v", err)
	}
	if err := tls.Validate(); err != nil {
		return nil, invalid(field, "%v", err)
	}
	return &config.TLS{Loaded: tls}, nil
}
