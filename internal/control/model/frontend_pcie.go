package model

import (
	"context"
	"math"
	"path/filepath"

	"github.com/npid-project/npid/internal/control/metrics"
	"github.com/npid-project/npid/internal/control/store"
	"github.com/npid-project/npid/npi"
	"github.com/npid-project/npid/npi/vfiouser"
	"github.com/npid-project/npid/npi/window"
	"github.com/npid-project/npid/nvmf"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

var pcieKind = deviceKind{
	handlePrefix: "nvme:", maxVolumes: nvmf.MaxNamespaces, hasFolder: true,
	number: pcieNumber, withDefaults: (*Model).withPCIeDefaults, merge: mergePCIe, newFrontEnd: newPCIeFrontEnd,
}

// pcieFrontEnd is an NVMe PCIe function, over vfio-user or a doorbell window.
type pcieFrontEnd struct {
	namespaces
	model  *Model
	name   string
	spec   *npidv1.PcieSpec
	server pcieServer // nil unless it runs
}

type pcieServer interface {
	Status() npi.Status
	Close() error
	Suspend(context.Context) error
}

func newPCIeFrontEnd(m *Model, record store.Device) (frontEnd, error) {
	n, err := newNamespaces(record)
	return &pcieFrontEnd{namespaces: n, model: m, name: record.Name, spec: record.Spec.GetPcie()}, err
}

func (f *pcieFrontEnd) path() string {
	if f.spec.Transport == npidv1.Transport_TRANSPORT_WINDOW {
		return filepath.Join(f.model.config.RunDir, f.name, "window")
	}
	return filepath.Join(f.model.config.RunDir, f.name, "cntrl")
}

func (f *pcieFrontEnd) start(spec *npidv1.DeviceSpec) (started, error) {
	if err := f.model.makeFolder(f.name, f.spec.Owner, f.spec.Group); err != nil {
		return started{}, err
	}
	parts := f.model.parts
	pollers := parts.DataPath.Pollers
	function, err := npi.NewFunction(npi.Config{
		Name: f.name, Subsystem: f.subsystem, MaxQueues: int(f.spec.MaxQueues),
		Pollers: pollers, Balancer: parts.DataPath.Balancer, Home: pollers[int(f.spec.PhysicalId+f.spec.VirtualId)%len(pollers)],
		Store: parts.Descriptors, Log: parts.Log, MSI: usesMSI(f.spec), Budget: parts.DataPath.Commands,
		NoShadowDoorbells: f.spec.NoShadowDoorbells, BootVolumeReady: f.bootVolumeReady,
		RetryTime: retryTime(f.spec, f.model.config.Volumes.IOTimeout),
	})
	if err != nil {
		return started{}, err
	}
	undo := rollback{func() { function.Close() }}
	defer undo.run()
	var server pcieServer
	if f.spec.Transport == npidv1.Transport_TRANSPORT_WINDOW {
		server, err = window.Serve(function, f.path(), window.Options{})
	} else {
		server, err = vfiouser.Serve(function, f.path(), vfiouser.Options{Doorbells: vfiouser.Doorbells(doorbellNames[f.spec.Doorbells])})
	}
	if err != nil {
		return started{}, err
	}
	undo.keep()
	f.server = server
	// A function that has lost its host or its state replays nothing.
	host := server.Status()
	return started{spec: spec, replays: host.Attached && host.Failure == ""}, nil
}

// bootVolumeReady is about the volume with the lowest NSID, which is the one that firmware tries first.
func (f *pcieFrontEnd) bootVolumeReady() bool {
	d, absent := f.model.findDevice(f.name)
	if absent != nil {
		return true
	}
	for _, v := range f.model.volumesOf(d) {
		switch described := f.model.describeVolume(v); described.State {
		case npidv1.VolumeState_VOLUME_STATE_LOCKED, npidv1.VolumeState_VOLUME_STATE_HELD, npidv1.VolumeState_VOLUME_STATE_DETACHING: // The host does not see it.
		case npidv1.VolumeState_VOLUME_STATE_ONLINE, npidv1.VolumeState_VOLUME_STATE_DEGRADED:
			return described.Fences == 0
		default:
			return false
		}
	}
	return true
}

func (f *pcieFrontEnd) knownSlots() uint64 {
	if f.server == nil {
		return math.MaxUint64 // Its host may be waiting in the descriptor store.
	}
	return f.namespaces.knownSlots()
}

func (f *pcieFrontEnd) status() hostStatus {
	var s npi.Status
	if f.server != nil {
		s = f.server.Status()
	}
	if s.HostLost {
		s.Failure = "its host no longer reads replies, as after a message that timed out while the daemon was away; " +
			"restart the VM with the x-msg-timeout that `npictl device show --format qemu` prints"
	}
	return hostStatus{path: f.path(), attached: s.Attached, ready: s.Ready, failure: s.Failure, Host: metrics.Host{
		Queues: s.Queues, InFlight: s.InFlight, Interrupts: s.Interrupts, Resets: s.Resets, Failures: s.Failures, Replayed: s.Replayed,
		Lost: s.HostLost,
	}}
}

func (f *pcieFrontEnd) close() error { return f.stop(pcieServer.Close) }

func (f *pcieFrontEnd) suspend(ctx context.Context) error {
	return f.stop(func(server pcieServer) error { return server.Suspend(ctx) })
}

func (f *pcieFrontEnd) stop(how func(pcieServer) error) (err error) {
	if f.server != nil {
		err = how(f.server)
	}
	f.server = nil
	f.subsystem.Close()
	return err
}
