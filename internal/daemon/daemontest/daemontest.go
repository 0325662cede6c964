// Package daemontest runs a daemon and a target inside a test. All of it ends with the test.
package daemontest

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/uuid"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/daemon"
	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/pollertest"
	"github.com/npid-project/npid/internal/target"
	"github.com/npid-project/npid/nvmf"
	"github.com/npid-project/npid/nvmf/tcptarget"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	smapb "github.com/npid-project/npid/proto/sma"
)

// Patience is how long a test waits for what should take a moment.
const Patience = time.Minute

// The key that Volume encrypts with, in hexadecimal.
var (
	Key  = strings.Repeat("0123456789abcdef", 4)
	Key2 = strings.Repeat("fedcba9876543210", 4)
)

// Well-formed secrets, each of one repeated byte.
const (
	HostSecret       = "DHHC-1:00:aGhoaGhoaGhoaGhoaGhoaGhoaGhoaGhoaGhoaGhoaGicgrbe:"
	ControllerSecret = "DHHC-1:00:Y2NjY2NjY2NjY2NjY2NjY2NjY2NjY2NjY2NjY2NjY2O1g8Y8:"
	TLSKey           = "NVMeTLSkey-1:01:dHR0dHR0dHR0dHR0dHR0dHR0dHR0dHR0dHR0dHR0dHTHTWxY:"
)

// Rig is a daemon with clients, and a target. Change Config and Options before Start or Restart.
type Rig struct {
	Config  *config.Config
	Options daemon.Options
	Target  *target.Target
	IDs     []uuid.UUID // of the target's volumes

	Daemon  *daemon.Daemon
	Conn    *grpc.ClientConn
	Control npidv1.ControlServiceClient
	SMA     smapb.StorageManagementAgentClient

	t testing.TB
}

// New starts a target with volumes of 4 MiB, and prepares a daemon's settings.
func New(t testing.TB, volumes int) *Rig {
	t.Helper()
	dir, err := os.MkdirTemp("", "npid")
	Must(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	r := &Rig{t: t, Config: config.Default(), Options: daemon.Options{Log: zap.NewNop()}}
	r.Config.StateDir, r.Config.RunDir = filepath.Join(dir, "state"), filepath.Join(dir, "run")
	r.Config.Keys.MasterKeyFile, r.Config.Metrics.Listen = "", "127.0.0.1:0"
	r.Config.Accel.Driver, r.Config.Accel.Threshold = pollertest.Driver(t).Name(), 0
	r.Config.Volumes.AttachTimeout, r.Config.DrainTimeout = Patience, Patience
	r.Config.Fabric.Defaults = config.Connection{
		KeepAlive: Patience, AdminTimeout: Patience, CommandTimeout: Patience, FenceTime: 100 * time.Millisecond,
	}
	namespaces := make([]target.Namespace, min(volumes, nvmf.MaxNamespaces))
	for i := range namespaces {
		namespaces[i].Bytes = 4 << 20
	}
	r.Target, err = target.Start(target.Config{Namespaces: namespaces})
	Must(t, err)
	t.Cleanup(func() {
		r.Stop()
		r.Target.Close()
	})
	for _, namespace := range r.Target.Namespaces {
		r.IDs = append(r.IDs, namespace.UUID)
	}
	for len(r.IDs) < volumes {
		r.addSubsystem()
	}
	return r
}

// addSubsystem gives the target more volumes than one subsystem holds. They have one block each.
func (r *Rig) addSubsystem() {
	subsystem, err := nvmf.NewSubsystem(nvmf.SubsystemConfig{NQN: fmt.Sprint(r.Target.NQN(), len(r.IDs))})
	Must(r.t, err)
	for nsid := range uint32(nvmf.MaxNamespaces) {
		memory, err := bdev.NewMemory(4096, 1)
		Must(r.t, err)
		id := uuid.New()
		Must(r.t, subsystem.AddNamespace(nsid+1, id, memory))
		r.IDs = append(r.IDs, id)
	}
	Must(r.t, r.Target.Server.AddSubsystem(subsystem, tcptarget.Access{AnyHost: true}))
}

// Start starts the daemon, and connects the clients.
func (r *Rig) Start() *Rig {
	r.t.Helper()
	var err error
	r.Daemon, err = daemon.Start(r.Config, r.Options)
	Must(r.t, err)
	r.Conn, err = grpc.NewClient(r.Daemon.GRPCAddress(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	Must(r.t, err)
	r.Control, r.SMA = npidv1.NewControlServiceClient(r.Conn), smapb.NewStorageManagementAgentClient(r.Conn)
	return r
}

// Stop closes the daemon, if it runs.
func (r *Rig) Stop() {
	r.t.Helper()
	if r.Daemon == nil {
		return
	}
	r.Conn.Close()
	if err := r.Daemon.Close(); err != nil {
		r.t.Errorf("close the daemon: %v", err)
	}
	r.Daemon = nil
}

// Restart replaces the daemon. If Options.Store is an *handover.Memory, hosts stay attached.
func (r *Rig) Restart() {
	r.t.Helper()
	r.Stop()
	if store, ok := r.Options.Store.(*handover.Memory); ok {
		next, err := store.Successor()
		Must(r.t, err)
		store.Close()
		r.Options.Store = next
	}
	r.Start()
}

// Volume describes one of the target's volumes, counted from 0, found by discovery and encrypted.
func (r *Rig) Volume(index int) *npidv1.VolumeSpec {
	return &npidv1.VolumeSpec{
		Id:         r.IDs[index].String(),
		Connection: &npidv1.Connection{Discovery: []string{r.Target.Address()}},
		Encryption: &npidv1.Encryption{Key: &npidv1.Key{Key: Key, Key2: Key2}},
	}
}

// Function describes a physical function with the default settings.
func Function(id uint32) *npidv1.DeviceSpec {
	return &npidv1.DeviceSpec{Kind: &npidv1.DeviceSpec_Pcie{Pcie: &npidv1.PcieSpec{PhysicalId: id}}}
}

// Create makes a device, with a volume unless that is nil.
func (r *Rig) Create(spec *npidv1.DeviceSpec, volume *npidv1.VolumeSpec) *npidv1.Device {
	r.t.Helper()
	response, err := r.Control.CreateDevice(r.t.Context(), &npidv1.CreateDeviceRequest{Spec: spec, Volume: volume})
	Must(r.t, err)
	return response.Device
}

// Host attaches to a device until the test ends.
func (r *Rig) Host(device *npidv1.Device) *host.Controller {
	r.t.Helper()
	controller, err := host.Open(context.Background(), device.Path, host.Options{})
	Must(r.t, err)
	r.t.Cleanup(controller.Abandon)
	return controller
}

// Must ends the test on an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Eventually waits until holds returns true.
func Eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(Patience); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}
