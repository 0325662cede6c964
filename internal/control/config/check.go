package config

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os/user"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/internal/control/store"
	"github.com/npid-project/npid/npi"
)

const (
	maxPollers  = 64
	slotsPerBus = 32
	// longestSocket is the longest path that the daemon makes in the run folder.
	longestSocket = "/pf65535vf65535/cntrl"
)

// SetBy records that a flag has replaced the value of key, so that errors name the flag.
func (c *Config) SetBy(key, flag string) {
	if c.origins == nil {
		c.origins = map[string]string{}
	}
	for known := range c.origins {
		if strings.HasPrefix(known, key+"[") {
			delete(c.origins, known)
		}
	}
	c.origins[key] = flag
}

// Check reads the keys and certificates that the settings name, and lists every fault.
func (c *Config) Check() error { return c.check(namedFiles{}) }

func (c *Config) check(files namedFiles) error {
	c.files = files
	k := &checker{origins: c.origins, files: files}
	k.folder("state_dir", &c.StateDir)
	k.folder("run_dir", &c.RunDir)
	k.require("run_dir", len(c.RunDir+longestSocket) <= MaxSocketPathBytes,
		fmt.Sprintf("is too long for the sockets in it; the most is %d bytes", MaxSocketPathBytes-len(longestSocket)))
	k.oneOf("log.format", &c.Log.Format, "text", "json")
	k.grpc(&c.GRPC)
	k.metrics(c.Metrics)
	k.dataPath(c.Pollers, &c.Accel)
	k.keys(&c.Keys)
	k.keyServices(&c.Keys)

	between(k, "devices.max", c.Devices.Max, 1, 4096)
	k.oneOf("devices.transport", &c.Devices.Transport, TransportVFIOUser, TransportWindow)
	between(k, "devices.max_queues", c.Devices.MaxQueues, 1, npi.MaxQueues)
	k.oneOf("devices.doorbells", &c.Devices.Doorbells, "auto", "trapped", "mapped")
	between(k, "volumes.max", c.Volumes.Max, 1, 65536)
	between(k, "volumes.attach_timeout", c.Volumes.AttachTimeout, time.Millisecond, time.Hour)
	between(k, "volumes.flush_interval", c.Volumes.FlushInterval, 0, time.Hour)
	between(k, "volumes.io_timeout", c.Volumes.IOTimeout, time.Millisecond, 24*time.Hour)
	k.oneOf("volumes.content_check", &c.Volumes.ContentCheck, ContentWarn, ContentRefuse, ContentOff)
	between(k, "drain_timeout", c.DrainTimeout, 0, time.Minute)

	k.fabric(&c.Fabric)
	k.qmp(&c.QMP)
	return errors.Join(k.faults...)
}

// Fault says where key was set, in front of err. It returns nil for nil.
func (c *Config) Fault(key string, err error) error {
	k := checker{origins: c.origins}
	k.note(key, err)
	return errors.Join(k.faults...)
}

type checker struct {
	files   namedFiles
	origins map[string]string
	faults  []error
}

// note records a fault at key's line, or at that of the nearest key above it that was set.
func (k *checker) note(key string, err error) {
	if err == nil {
		return
	}
	origin := key
	for above := key; above != ""; above = above[:max(strings.LastIndexAny(above, ".["), 0)] {
		if known, ok := k.origins[above]; ok {
			origin = known
			if strings.HasSuffix(known, above) {
				origin += key[len(above):]
			}
			break
		}
	}
	k.faults = append(k.faults, fmt.Errorf("%s: %w", origin, err))
}

func (k *checker) require(key string, ok bool, otherwise string) {
	if !ok {
		k.note(key, errors.New(otherwise))
	}
}

func (k *checker) oneOf(key string, value *string, choices ...string) {
	*value = strings.ToLower(*value)
	k.require(key, slices.Contains(choices, *value), fmt.Sprintf("%q is not one of %s", *value, strings.Join(choices, ", ")))
}

func between[T cmp.Ordered](k *checker, key string, value, least, most T) {
	k.require(key, least <= value && value <= most, fmt.Sprintf("%v is not from %v to %v", value, least, most))
}

// folder makes a path absolute, since other processes are told of it.
func (k *checker) folder(key string, path *string) {
	k.require(key, *path != "", "is empty")
	absolute, err := filepath.Abs(*path)
	k.note(key, err)
	*path = absolute
}

func (k *checker) grpc(g *GRPC) {
	for i, text := range g.Listen {
		key := fmt.Sprintf("grpc.listen[%d]", i)
		network, address, err := SplitAddress(text)
		k.note(key, err)
		k.require(key, network != "tcp" || IsLoopback(address) || g.TLS != nil || g.Insecure,
			fmt.Sprintf("%s is not a loopback address, and calls carry keys; set grpc.tls for mutual TLS, "+
				"or --insecure-plaintext to let anyone who can reach it control this daemon", text))
	}
	_, err := g.GroupID()
	k.note("grpc.group", err)
	if g.TLS != nil {
		g.TLS.Loaded, err = g.TLS.load(k.files)
		k.note("grpc.tls", err)
	}
}

// GroupID is the group of the Unix sockets, or -1 to leave it.
func (g *GRPC) GroupID() (int, error) {
	if id, err := strconv.Atoi(cmp.Or(g.Group, "-1")); err == nil {
		return id, nil
	}
	group, err := user.LookupGroup(g.Group)
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(group.Gid)
}

// load reads the files into a server's settings.
func (m *MutualTLS) load(files namedFiles) (*tls.Config, error) {
	if m.CertFile == "" || m.KeyFile == "" || m.ClientCAFile == "" {
		return nil, errors.New("needs all of cert_file, key_file and client_ca_file")
	}
	certificatePEM, certificateErr := files.read(m.CertFile)
	keyPEM, keyErr := files.read(m.KeyFile)
	authorities, authoritiesErr := files.read(m.ClientCAFile)
	if err := cmp.Or(certificateErr, keyErr, authoritiesErr); err != nil {
		return nil, err
	}
	certificate, err := tls.X509KeyPair(certificatePEM, keyPEM)
	if err != nil {
		return nil, err
	}
	pool := x509.NewCertPool()
	if !pool.AppendCertsFromPEM(authorities) {
		return nil, fmt.Errorf("%s holds no PEM certificate", m.ClientCAFile)
	}
	return &tls.Config{
		Certificates: []tls.Certificate{certificate},
		ClientCAs:    pool,
		ClientAuth:   tls.RequireAndVerifyClientCert,
		MinVersion:   tls.VersionTLS12,
	}, nil
}

func (k *checker) metrics(m Metrics) {
	if !m.Enabled() {
		k.require("metrics.pprof", !m.Pprof, "needs metrics.listen")
		return
	}
	network, address, err := SplitAddress(m.Listen)
	k.note("metrics.listen", err)
	k.require("metrics.pprof", !m.Pprof || network != "tcp" || IsLoopback(address),
		"has no access control, so metrics.listen must be a loopback address or a Unix socket")
}

func (k *checker) dataPath(p Pollers, a *Accel) {
	between(k, "pollers.count", p.Count, 0, maxPollers)
	k.require("pollers.cpus", len(p.CPUs) <= maxPollers, fmt.Sprintf("names more than %d CPUs", maxPollers))
	k.require("pollers.count", p.Count == 0 || len(p.CPUs) == 0 || p.Count == len(p.CPUs),
		fmt.Sprintf("is %d, but pollers.cpus names %d CPUs, one for each poller", p.Count, len(p.CPUs)))
	between(k, "pollers.spin", p.Spin, 0, time.Hour)
	between(k, "pollers.pool_size", p.PoolSize, 4*accel.MaxBufferBytes, 16<<30)
	k.oneOf("accel.driver", &a.Driver, DriverInline, DriverLookaside)
	between(k, "accel.threshold", a.Threshold, 0, 1<<30)
	between(k, "accel.workers", a.Workers, 1, maxPollers)
}

func (k *checker) keys(keys *Keys) {
	k.oneOf("keys.storage", &keys.Storage, StorageWrapped, StorageNone)
	k.masterKey("keys.master_key_file", keys.MasterKeyFile)
	k.masterKey("keys.previous_master_key_file", keys.PreviousMasterKeyFile)
}

var (
	masterKeyForm = regexp.MustCompile(`(?:[[:xdigit:]]{64}|[[:alnum:]+/]{40}=)$`)
	// errKeyAsPath stands in for the error from opening the file, which would print the key.
	errKeyAsPath = errors.New("want the path of a file that holds the key, not the key itself")
)

func (k *checker) masterKey(key, path string) {
	switch {
	case masterKeyForm.MatchString(path) && !exists(path):
		k.note(key, errKeyAsPath)
	case path != "":
		k.note(key, store.CheckMasterKey(path))
	}
}

func (k *checker) qmp(q *QMP) {
	if q.Address == "" {
		k.require("qmp.address", len(q.Buses) == 0, "is missing")
		return
	}
	_, _, err := SplitAddress(q.Address)
	k.note("qmp.address", err)
	k.require("qmp.buses", len(q.Buses) > 0, "needs at least one bus to plug devices into")
	between(k, "qmp.timeout", q.Timeout, time.Millisecond, time.Hour)
	for i := range q.Buses {
		bus, key := &q.Buses[i], fmt.Sprintf("qmp.buses[%d]", i)
		bus.Count = cmp.Or(bus.Count, slotsPerBus)
		k.require(key+".name", bus.Name != "", "is missing")
		between(k, key+".count", bus.Count, 1, slotsPerBus)
	}
}
