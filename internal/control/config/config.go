// Package config is the daemon's settings: their defaults, the YAML file that
// changes them, and the checks that they must pass.
//
// A Config is filled in, checked once with [Config.Check], and only read from then on.
package config

import (
	"crypto/tls"
	"net/netip"
	"time"

	"go.uber.org/zap/zapcore"

	"github.com/npid-project/npid/bdev/remote"
	"github.com/npid-project/npid/crypto"
	"github.com/npid-project/npid/internal/control/keyservice"
)

// Config is everything that can be set.
type Config struct {
	StateDir string  `yaml:"state_dir,path"`
	RunDir   string  `yaml:"run_dir,path"`
	Log      Log     `yaml:"log"`
	GRPC     GRPC    `yaml:"grpc"`
	Metrics  Metrics `yaml:"metrics"`
	Pollers  Pollers `yaml:"pollers"`
	Accel    Accel   `yaml:"accel"`
	Keys     Keys    `yaml:"keys"`
	Devices  Devices `yaml:"devices"`
	Volumes  Volumes `yaml:"volumes"`
	Fabric   Fabric  `yaml:"fabric"`
	QMP      QMP     `yaml:"qmp"`

	// DrainTimeout is how long a restart waits for commands in flight.
	DrainTimeout time.Duration `yaml:"drain_timeout"`

	origins map[string]string // where each key was set, for errors
	path    string
	text    []byte
	files   namedFiles // as Check read them
}

// Log is how the daemon logs.
type Log struct {
	Level  zapcore.Level `yaml:"level"`
	Format string        `yaml:"format"`
}

// GRPC is where the services listen, and who may call them.
type GRPC struct {
	// Listen holds "unix:PATH" and "host:port". If empty, it is the socket in the run folder.
	Listen []string `yaml:"listen"`
	// Group owns the Unix sockets, in place of the daemon's own.
	Group string `yaml:"group"`
	// TLS, if set, has every TCP listener demand a client certificate.
	TLS *MutualTLS `yaml:"tls"`
	// Insecure allows plaintext beyond loopback.
	Insecure bool `yaml:"insecure_plaintext"`
}

// MutualTLS names PEM files.
type MutualTLS struct {
	CertFile     string `yaml:"cert_file,path"`
	KeyFile      string `yaml:"key_file,path"`
	ClientCAFile string `yaml:"client_ca_file,path"`

	// Loaded is filled in by Check.
	Loaded *tls.Config
}

// Metrics is the HTTP endpoint for metrics, health and readiness.
type Metrics struct {
	// Listen is an address, or "" or "off" for none.
	Listen string `yaml:"listen"`
	Pprof  bool   `yaml:"pprof"`
}

// Enabled reports whether there is an endpoint.
func (m Metrics) Enabled() bool { return m.Listen != "" && m.Listen != "off" }

// Pollers are the threads of the data path.
type Pollers struct {
	// Count is how many. If 0, one for each of CPUs, or one.
	Count int `yaml:"count"`
	// CPUs, if any, pins one poller to each.
	CPUs     CPUList       `yaml:"cpus"`
	Spin     time.Duration `yaml:"spin"`
	PoolSize Size          `yaml:"pool_size"`
	// Balance places queues by load, and moves them off a saturated poller.
	Balance bool `yaml:"balance"`
}

// Number is how many pollers run.
func (p Pollers) Number() int { return max(p.Count, len(p.CPUs), 1) }

// Accel chooses what runs copies, ciphers and digests.
type Accel struct {
	Driver    string  `yaml:"driver"`
	Threshold Size    `yaml:"threshold"`
	Workers   int     `yaml:"workers"`
	CPUs      CPUList `yaml:"cpus"`
}

// Keys is how volumes' keys are kept.
type Keys struct {
	Storage               string `yaml:"storage"`
	MasterKeyFile         string `yaml:"master_key_file,path"`
	PreviousMasterKeyFile string `yaml:"previous_master_key_file,path"`
	LockUnreadable        bool   `yaml:"lock_unreadable"`

	Services             []keyservice.Service `yaml:"services"`
	MasterKeyRef         string               `yaml:"master_key_ref"`
	PreviousMasterKeyRef string               `yaml:"previous_master_key_ref"`
}

// Devices holds the defaults and limits of devices.
type Devices struct {
	Max       int    `yaml:"max"`
	Transport string `yaml:"transport"`
	MaxQueues int    `yaml:"max_queues"`
	Doorbells string `yaml:"doorbells"`
}

// Volumes holds the defaults and limits of volumes.
type Volumes struct {
	Max int `yaml:"max"`
	// Layout is also what SMA's tweak mode 0 means.
	Layout        crypto.Layout `yaml:"layout"`
	Deallocate    bool          `yaml:"deallocate"`
	WriteThrough  bool          `yaml:"write_through"`
	Multipath     remote.Policy `yaml:"multipath"`
	AttachTimeout time.Duration `yaml:"attach_timeout"`
	IOTimeout     time.Duration `yaml:"io_timeout"`
	// FlushInterval is zero for no background flushes.
	FlushInterval      time.Duration `yaml:"flush_interval"`
	FailFlushAfterLoss bool          `yaml:"fail_flush_after_loss"`

	Exclusive bool `yaml:"exclusive"`
	// Hold makes stored volumes wait for the operator after a start.
	Hold bool `yaml:"hold"`

	RequireEncryption bool   `yaml:"require_encryption"`
	ContentCheck      string `yaml:"content_check"`
}

// Port is a storage interface to set up.
type Port struct {
	Interface string         `yaml:"interface"`
	Addresses []netip.Prefix `yaml:"addresses"`
	MTU       int            `yaml:"mtu"`
	Filter    bool           `yaml:"filter,omitempty"`
}

// QMP is a QEMU to hot-plug devices into.
type QMP struct {
	Address string        `yaml:"address"`
	Buses   []Bus         `yaml:"buses"`
	Timeout time.Duration `yaml:"timeout"`
	// Unplug lets a deletion take a device from a running QEMU. Version 11.1 aborts
	// when it frees a vfio-user device that has MSI-X, so that is not the default.
	Unplug bool `yaml:"unplug"`
	// MSIX gives new devices MSI-X. Otherwise they have MSI, and can be unplugged whatever Unplug says.
	MSIX bool `yaml:"msix"`
}

// Bus is a PCI bus of that QEMU.
type Bus struct {
	Name string `yaml:"name"`
	// Count is how many of its slots are ours. If 0, all.
	Count int `yaml:"count"`
}

// The values of the settings that are a choice.
const (
	DriverInline    = "inline"
	DriverLookaside = "lookaside"

	StorageWrapped = "wrapped"
	StorageNone    = "none"

	TransportVFIOUser = "vfio-user"
	TransportWindow   = "window"
)

// Default returns the settings of a daemon with no file, for this user and environment.
func Default() *Config {
	return &Config{
		StateDir:     defaultStateDir(),
		RunDir:       defaultRunDir(),
		Log:          Log{Level: zapcore.InfoLevel, Format: "text"},
		Metrics:      Metrics{Listen: "127.0.0.1:9464"},
		Pollers:      Pollers{PoolSize: 32 << 20, Balance: true},
		Accel:        Accel{Driver: DriverInline, Threshold: 32 << 10, Workers: 1},
		Keys:         Keys{Storage: StorageWrapped, MasterKeyFile: defaultMasterKeyFile()},
		Devices:      Devices{Max: 256, Transport: TransportVFIOUser, MaxQueues: 16, Doorbells: "auto"},
		Volumes:      Volumes{Max: 1024, AttachTimeout: 10 * time.Second, IOTimeout: remote.DefaultIOTimeout, FlushInterval: time.Second, ContentCheck: ContentWarn},
		QMP:          QMP{Timeout: 15 * time.Second},
		DrainTimeout: 2 * time.Second,
	}
}
