// Package hosttest serves encrypted memory as an NVMe drive within a test's own process, for a host to attach to.
package hosttest

import (
	"cmp"
	"context"
	"crypto/sha512"
	"os"
	"path/filepath"
	"runtime"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/crypto"
	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/pollertest"
	"github.com/npid-project/npid/npi"
	"github.com/npid-project/npid/npi/vfiouser"
	"github.com/npid-project/npid/npi/window"
	"github.com/npid-project/npid/nvmf"
	"github.com/npid-project/npid/poller"
	"github.com/npid-project/npid/poller/balance"
)

// Patience bounds every wait. It is long, for the machine may be overloaded.
const Patience = 30 * time.Second

const spareProcs = 6

// Way is a transport and a manner of driving it.
type Way struct {
	Name    string
	Window  bool
	Options host.Options
}

// The ways in.
var (
	Shadow  = Way{Name: "shadow"}
	Trapped = Way{Name: "trapped", Options: host.Options{Doorbells: host.DoorbellsTrapped}}
	Mapped  = Way{Name: "mapped", Options: host.Options{Doorbells: host.DoorbellsMapped}}
	Window  = Way{Name: "window", Window: true}

	Ways = []Way{Shadow, Trapped, Mapped, Window}
)

// Config sets up a drive. The zero value is 16 MiB in blocks of 512 bytes, over vfio-user, on a new poller.
type Config struct {
	Way        Way
	Name       string // decides the NQN, the UUIDs and the key
	Pollers    []*poller.Poller
	Balancer   *balance.Balancer
	BlockBytes int
	Bytes      int
	Log        *zap.Logger
}

type server interface {
	Close() error
	Suspend(context.Context) error
	Status() npi.Status
}

// Drive is a function with namespace 1. It ends with the test.
type Drive struct {
	Config
	Dir, Path string // the function's folder, and the socket or window in it
	Subsystem *nvmf.Subsystem
	Store     *handover.Memory
	*Volume

	t      testing.TB
	server server
}

// Volume is the stack behind a namespace: the cipher, the gate and the memory.
type Volume struct {
	UUID   [16]byte
	Gate   *Gate
	Stored *bdev.Memory
	device bdev.Device
}

// Start serves a drive.
func Start(t testing.TB, config Config) *Drive {
	t.Helper()
	config.Name, config.BlockBytes, config.Bytes = cmp.Or(config.Name, "pf0vf0"), cmp.Or(config.BlockBytes, 512), cmp.Or(config.Bytes, 16<<20)
	if config.Pollers == nil {
		config.Pollers = pollertest.Start(t, 1)
	}
	// As in the daemon, pollers that spin must not keep other goroutines from running.
	if procs := len(config.Pollers) + spareProcs; runtime.GOMAXPROCS(0) < procs {
		runtime.GOMAXPROCS(procs)
	}
	d := &Drive{Config: config, t: t, Dir: TempDir(t), Store: handover.NewMemory()}
	if d.Path = filepath.Join(d.Dir, "cntrl"); config.Way.Window {
		d.Path = filepath.Join(d.Dir, "window")
	}
	d.Volume = d.newVolume(1)
	t.Cleanup(func() {
		d.Close()
		d.Store.Close()
	})
	d.serve()
	return d
}

// TempDir is t.TempDir with a name short enough for a socket.
func TempDir(t testing.TB) string {
	dir, err := os.MkdirTemp("", "npid")
	Must(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

func (d *Drive) newVolume(nsid uint32) *Volume {
	secret := sha512.Sum512(append([]byte(d.Name), byte(nsid)))
	key, err := crypto.NewKey(secret[:32], secret[32:])
	Must(d.t, err)
	id := sha512.Sum512(secret[:])
	v := &Volume{UUID: [16]byte(id[:])}
	v.Stored, err = bdev.NewMemory(d.BlockBytes, uint64(d.Bytes/d.BlockBytes))
	Must(d.t, err)
	v.Gate = newGate(v.Stored)
	v.device, err = crypto.NewDevice(v.Gate, key, crypto.Plain64)
	Must(d.t, err)
	d.t.Cleanup(func() { Must(d.t, v.device.Close(context.Background())) })
	return v
}

// Attach adds a namespace, which does not outlive Suspend.
func (d *Drive) Attach(nsid uint32) *Volume {
	v, subsystem := d.newVolume(nsid), d.Subsystem
	Must(d.t, subsystem.AddNamespace(nsid, v.UUID, v.device))
	d.t.Cleanup(func() { _ = subsystem.RemoveNamespace(nsid) }) // The test may have done so.
	return v
}

// Change alters what namespace 1's device says of itself.
func (d *Drive) Change(change func(*bdev.Info)) {
	d.Gate.mu.Lock()
	change(&d.Gate.info)
	d.Gate.mu.Unlock()
	d.Subsystem.NamespaceChanged(1)
}

func (d *Drive) serve() {
	var err error
	d.Subsystem, err = nvmf.NewSubsystem(nvmf.SubsystemConfig{NQN: "nqn.2026-01.org.example:" + d.Name})
	Must(d.t, err)
	Must(d.t, d.Subsystem.AddNamespace(1, d.UUID, d.device))
	function, err := npi.NewFunction(npi.Config{Name: d.Name, Subsystem: d.Subsystem, Pollers: d.Pollers, Balancer: d.Balancer, Store: d.Store, Log: d.Log})
	Must(d.t, err)
	var s server
	if d.Way.Window {
		s, err = window.Serve(function, d.Path, window.Options{})
	} else {
		s, err = vfiouser.Serve(function, d.Path, vfiouser.Options{})
	}
	Must(d.t, err)
	d.server = s
}

// Suspend stops the drive as a daemon that is restarting does. With a context
// that has ended, it leaves the commands in flight as a crash would.
func (d *Drive) Suspend(ctx context.Context) {
	if err := d.server.Suspend(ctx); ctx.Err() == nil {
		Must(d.t, err)
	}
	d.server = nil
	d.Subsystem.Close()
}

// Resume starts the successor of a suspended drive.
func (d *Drive) Resume() {
	store, err := d.Store.Successor()
	Must(d.t, err)
	d.Store = store
	d.serve()
}

// Close ends the drive for good.
func (d *Drive) Close() {
	if d.server != nil {
		Must(d.t, d.server.Close())
		d.server = nil
		d.Subsystem.Close()
	}
}

// Status describes the function.
func (d *Drive) Status() npi.Status { return d.server.Status() }

// Open attaches a host, which is abandoned when the test ends. The last host must have left.
func (d *Drive) Open(adjust ...func(*host.Options)) *host.Controller {
	d.t.Helper()
	options := d.Way.Options
	options.Timeout = Patience
	for _, change := range adjust {
		change(&options)
	}
	d.AwaitVacancy()
	c, err := host.Open(context.Background(), d.Dir, options)
	Must(d.t, err)
	d.t.Cleanup(c.Abandon)
	return c
}

// AwaitVacancy returns once the function has no host.
func (d *Drive) AwaitVacancy() {
	d.t.Helper()
	Eventually(d.t, "the function has no host", func() bool { return !d.Status().Attached })
}

// Eventually waits for a condition.
func Eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(Patience); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// Must ends the test on an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
