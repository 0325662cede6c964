package config

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"github.com/npid-project/npid/bdev/remote"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvme/auth"
	"github.com/npid-project/npid/nvmf"
	"github.com/npid-project/npid/tcp"
)

// Fabric is how targets are reached.
type Fabric struct {
	// HostNQN names the daemon to targets. If empty, it comes from the stored host id.
	HostNQN  string     `yaml:"hostnqn"`
	Defaults Connection `yaml:"defaults"`
	Targets  []Target   `yaml:"targets"`
	Ports    []Port     `yaml:"ports"`
}

// Target changes the settings of the connections that match all of its conditions.
type Target struct {
	// Address is a host, a host:port or a network such as 192.0.2.0/24.
	Address string `yaml:"address"`
	SubNQN  string `yaml:"subnqn"`
	HostNQN string `yaml:"hostnqn"`
	Connection
}

// Connection is the settings of a connection to a target. What is nil or zero is inherited.
type Connection struct {
	HeaderDigest         *bool         `yaml:"header_digest"`
	DataDigest           *bool         `yaml:"data_digest"`
	AllowDeclinedDigests *bool         `yaml:"allow_declined_digests"`
	KeepAlive            time.Duration `yaml:"keep_alive_timeout"`
	AdminTimeout         time.Duration `yaml:"admin_timeout"`
	CommandTimeout       time.Duration `yaml:"command_timeout"`
	FenceTime            time.Duration `yaml:"fence_time"`
	TrustPaths           *bool         `yaml:"trust_paths"`
	QueueDepth           int           `yaml:"queue_depth"`
	Interface            string        `yaml:"interface"`
	Source               netip.Addr    `yaml:"source"`
	Auth                 *Auth         `yaml:"auth"`
	TLS                  *TLS          `yaml:"tls"`
}

// Auth is DH-HMAC-CHAP.
type Auth struct {
	Disabled             bool         `yaml:"disabled"`
	HostSecretFile       string       `yaml:"host_secret_file,path"`
	ControllerSecretFile string       `yaml:"controller_secret_file,path"`
	Hashes               []auth.Hash  `yaml:"hashes"`
	Groups               []auth.Group `yaml:"dh_groups"`

	// Loaded is filled in by Check, and is nil if disabled.
	Loaded *auth.CHAP
}

// TLS is TLS 1.3 with a pre-shared key.
type TLS struct {
	Disabled        bool        `yaml:"disabled"`
	KeyFile         string      `yaml:"key_file,path"`
	IdentityVersion int         `yaml:"identity_version"`
	Labels          auth.Labels `yaml:"labels"`
	Identity        string      `yaml:"identity"`

	// Loaded is filled in by Check, and is nil if disabled.
	Loaded *auth.TLS
}

// Settings returns how to connect to target: the defaults, then each matching
// entry in turn, then a volume's own.
func (f *Fabric) Settings(target remote.Target, own Connection) remote.Settings {
	discovery := target.SubNQN == nvme.DiscoveryNQN
	merged := f.Defaults
	var forDiscovery Connection
	for _, entry := range f.Targets {
		if entry.matches(target) {
			merged = merged.with(entry.Connection)
			if entry.SubNQN == nvme.DiscoveryNQN {
				forDiscovery = forDiscovery.with(entry.Connection)
			}
		}
	}
	// A volume's secrets are its subsystem's, so an entry that names the discovery service wins over them.
	settings := merged.with(own).with(forDiscovery).settings()
	if discovery && forDiscovery.Auth == nil && settings.Auth != nil {
		// Few discovery services can prove themselves, and the subsystem still must.
		oneWay := *settings.Auth
		oneWay.ControllerSecret = nil
		settings.Auth = &oneWay
	}
	return settings
}

func (c Connection) with(over Connection) Connection {
	return Connection{
		HeaderDigest:         cmp.Or(over.HeaderDigest, c.HeaderDigest),
		DataDigest:           cmp.Or(over.DataDigest, c.DataDigest),
		AllowDeclinedDigests: cmp.Or(over.AllowDeclinedDigests, c.AllowDeclinedDigests),
		KeepAlive:            cmp.Or(over.KeepAlive, c.KeepAlive),
		AdminTimeout:         cmp.Or(over.AdminTimeout, c.AdminTimeout),
		CommandTimeout:       cmp.Or(over.CommandTimeout, c.CommandTimeout),
		FenceTime:            cmp.Or(over.FenceTime, c.FenceTime),
		TrustPaths:           cmp.Or(over.TrustPaths, c.TrustPaths),
		QueueDepth:           cmp.Or(over.QueueDepth, c.QueueDepth),
		Interface:            cmp.Or(over.Interface, c.Interface),
		Source:               cmp.Or(over.Source, c.Source),
		Auth:                 cmp.Or(over.Auth, c.Auth),
		TLS:                  cmp.Or(over.TLS, c.TLS),
	}
}

func (c Connection) settings() remote.Settings {
	s := remote.Settings{
		HeaderDigest: c.digestPolicy(c.HeaderDigest), DataDigest: c.digestPolicy(c.DataDigest),
		KeepAlive: c.KeepAlive, AdminTimeout: c.AdminTimeout, CommandTimeout: c.CommandTimeout, FenceTime: c.FenceTime,
		QueueDepth: c.QueueDepth, Interface: c.Interface, TrustPaths: c.TrustPaths != nil && *c.TrustPaths,
	}
	if c.Source.IsValid() {
		s.Source = c.Source.String()
	}
	if c.Auth != nil {
		s.Auth = c.Auth.Loaded
	}
	if c.TLS != nil {
		s.TLS = c.TLS.Loaded
	}
	return s
}

func (c Connection) digestPolicy(wanted *bool) tcp.DigestPolicy {
	switch {
	case wanted != nil && !*wanted:
		return tcp.DigestOff
	case c.AllowDeclinedDigests != nil && *c.AllowDeclinedDigests:
		return tcp.DigestPreferred
	}
	return tcp.DigestRequired
}

func (t *Target) matches(target remote.Target) bool {
	if t.SubNQN != "" && t.SubNQN != target.SubNQN || t.HostNQN != "" && t.HostNQN != target.HostNQN {
		return false
	}
	if t.Address == "" {
		return true
	}
	pattern, _ := parsePattern(t.Address)
	return pattern.matches(target.Address)
}

// pattern is a parsed Target.Address.
type pattern struct {
	network netip.Prefix // if not valid, name applies
	name    string
	port    string // empty for any
}

func parsePattern(text string) (p pattern, err error) {
	if strings.Contains(text, "/") {
		if p.network, err = netip.ParsePrefix(text); err != nil {
			return p, fmt.Errorf("%q is not a network such as 192.0.2.0/24", text)
		}
		return p, nil
	}
	if p.name, p.port, err = net.SplitHostPort(text); err != nil {
		p.name = strings.Trim(text, "[]")
	} else if port, err := strconv.ParseUint(p.port, 10, 16); err != nil || strconv.FormatUint(port, 10) != p.port {
		return p, fmt.Errorf("%q is not a port", p.port)
	}
	if ip, err := netip.ParseAddr(p.name); err == nil {
		p.network = netip.PrefixFrom(ip.Unmap(), ip.Unmap().BitLen())
	} else if strings.ContainsAny(p.name, ": ,*") || strings.Trim(p.name, "0123456789.") == "" {
		return p, fmt.Errorf("%q is not a host, a host:port or a network", text)
	}
	return p, nil
}

func (p pattern) matches(address string) bool {
	host, port, _ := net.SplitHostPort(address)
	if p.port != "" && p.port != port {
		return false
	}
	if ip, err := netip.ParseAddr(host); err == nil {
		return p.network.Contains(ip.Unmap().WithZone(""))
	}
	return strings.EqualFold(host, p.name)
}

func (k *checker) fabric(f *Fabric) {
	k.nqn("fabric.hostnqn", f.HostNQN)
	k.connection("fabric.defaults", &f.Defaults)
	for i := range f.Targets {
		target, key := &f.Targets[i], fmt.Sprintf("fabric.targets[%d]", i)
		k.require(key, target.Address+target.SubNQN+target.HostNQN != "", "needs an address, a subnqn or a hostnqn to match")
		if target.Address != "" {
			_, err := parsePattern(target.Address)
			k.note(key+".address", err)
		}
		k.nqn(key+".subnqn", target.SubNQN)
		k.nqn(key+".hostnqn", target.HostNQN)
		k.connection(key, &target.Connection)
	}
	for i, port := range f.Ports {
		key := fmt.Sprintf("fabric.ports[%d]", i)
		k.require(key+".interface", port.Interface != "", "is missing")
		if port.MTU != 0 {
			between(k, key+".mtu", port.MTU, 576, 65535)
		}
	}
}

func (k *checker) nqn(key, nqn string) {
	if nqn != "" {
		k.note(key, nvmf.CheckNQN(nqn))
	}
}

func (k *checker) connection(key string, c *Connection) {
	if c.KeepAlive != 0 {
		between(k, key+".keep_alive_timeout", c.KeepAlive, 100*time.Millisecond, time.Hour)
	}
	between(k, key+".queue_depth", c.QueueDepth, 0, 1023)
	if c.Auth != nil && !c.Auth.Disabled {
		k.auth(key+".auth", c.Auth)
	}
	if c.TLS != nil && !c.TLS.Disabled {
		k.tls(key+".tls", c.TLS)
	}
}

func (k *checker) auth(key string, a *Auth) {
	a.Loaded = &auth.CHAP{Hashes: a.Hashes, Groups: a.Groups}
	a.Loaded.HostSecret = readKey(k, key+".host_secret_file", a.HostSecretFile, auth.ParseSecret)
	if a.ControllerSecretFile != "" {
		a.Loaded.ControllerSecret = readKey(k, key+".controller_secret_file", a.ControllerSecretFile, auth.ParseSecret)
	}
	if a.Loaded.HostSecret != nil {
		k.note(key, a.Loaded.Validate())
	}
}

func (k *checker) tls(key string, t *TLS) {
	t.Loaded = &auth.TLS{IdentityVersion: t.IdentityVersion, Labels: t.Labels, Identity: t.Identity}
	if t.Loaded.Key = readKey(k, key+".key_file", t.KeyFile, auth.ParseTLSKey); t.Loaded.Key != nil {
		k.note(key, t.Loaded.Validate())
	}
}

func readKey[T any](k *checker, key, path string, parse func(string) (*T, error)) *T {
	switch {
	case path == "":
		k.note(key, errors.New("is missing"))
	case strings.Contains(path, ":") && (strings.Contains(strings.ToUpper(path), "DHHC-") || strings.Contains(strings.ToUpper(path), "NVMETLSKEY-")):
		k.note(key, errKeyAsPath)
	default:
		text, err := k.files.read(path)
		if err != nil {
			k.note(key, err)
			return nil
		}
		value, err := parse(string(text))
		if err != nil {
			k.note(key, fmt.Errorf("%s: %w", path, err))
		}
		return value
	}
	return nil
}
