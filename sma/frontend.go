package sma

import (
	"context"
	"errors"
	"os"
	"path/filepath"

	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/npid-project/npid/internal/control/store"
	"github.com/npid-project/npid/npi"
	"github.com/npid-project/npid/npi/vfiouser"
	"github.com/npid-project/npid/npi/window"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// frontend serves a device to its host.
type frontend interface {
	Status() npi.Status
	Close() error
	Suspend(context.Context) error
}

// start gives a device its frontend. It returns spec with the ports that were chosen.
func (m *Model) start(d *device, spec *npidv1.DeviceSpec) (_ *npidv1.DeviceSpec, err error) {
	var front frontend
	if pcie := spec.GetPcie(); pcie != nil {
		front, err = m.serveFunction(d, pcie)
	} else {
		front, spec, err = m.target.export(d.subsystem, spec)
	}
	d.frontMu.Lock()
	defer d.frontMu.Unlock()
	if d.frontErr = err; err != nil {
		return nil, status.Errorf(codes.Internal, "start device %s: %v", d.name, err)
	}
	d.front = front
	return spec, nil
}

func (m *Model) serveFunction(d *device, spec *npidv1.PcieSpec) (front frontend, err error) {
	path := m.pathOf(d.name, spec)
	if err := os.MkdirAll(filepath.Dir(path), 0o750); err != nil {
		return nil, err
	}
	pollers := m.parts.DataPath.Pollers
	function, err := npi.NewFunction(npi.Config{
		Name: d.name, Subsystem: d.subsystem, MaxQueues: int(spec.MaxQueues),
		Pollers: pollers, Home: pollers[int(spec.PhysicalId+spec.VirtualId)%len(pollers)],
		Store: m.parts.Descriptors, Log: m.log,
	})
	if err != nil {
		return nil, err
	}
	if spec.Transport == npidv1.Transport_TRANSPORT_WINDOW {
		front, err = window.Serve(function, path, window.Options{})
	} else {
		front, err = vfiouser.Serve(function, path, vfiouser.Options{Doorbells: vfiouser.Doorbells(doorbellNames[spec.Doorbells])})
	}
	if err != nil {
		function.Close()
		return nil, err
	}
	return front, nil
}

// pathOf is where a host finds a function.
func (m *Model) pathOf(name string, spec *npidv1.PcieSpec) string {
	switch {
	case spec == nil:
		return ""
	case spec.Transport == npidv1.Transport_TRANSPORT_WINDOW:
		return filepath.Join(m.config.RunDir, name, "window")
	}
	return filepath.Join(m.config.RunDir, name, "cntrl")
}

// removeFolder does nothing unless name is a function's.
func (m *Model) removeFolder(name string) {
	if functionNumber(name) < 0 {
		return
	}
	if err := os.RemoveAll(filepath.Join(m.config.RunDir, name)); err != nil {
		m.log.Warn("cannot remove a device's folder", zap.Error(err))
	}
}

// status returns why the frontend is not running, if it is not.
func (d *device) status() (npi.Status, error) {
	d.frontMu.RLock()
	defer d.frontMu.RUnlock()
	if d.front == nil {
		return npi.Status{}, d.frontErr
	}
	return d.front.Status(), nil
}

func (m *Model) hotPlugs(spec *npidv1.PcieSpec) bool {
	return m.qemu != nil && spec.GetTransport() == npidv1.Transport_TRANSPORT_VFIO_USER && spec.GetVirtualId() == 0
}

func (m *Model) plug(ctx context.Context, record store.Device) error {
	spec := record.Spec.GetPcie()
	if !m.hotPlugs(spec) {
		return nil
	}
	if err := m.qemu.Plug(ctx, qemuID(record.Name), int(spec.PhysicalId), m.pathOf(record.Name, spec)); err != nil {
		return status.Errorf(codes.Internal, "plug %s into QEMU: %v", record.Name, err)
	}
	return nil
}

// unplug comes before the socket closes, because QEMU may abort once it has lost a device's server.
func (m *Model) unplug(ctx context.Context, record store.Device) error {
	if !m.hotPlugs(record.Spec.GetPcie()) {
		return nil
	}
	var stays bool
	var err error
	if m.config.QMP.Unplug {
		err = m.qemu.Unplug(ctx, qemuID(record.Name))
	} else {
		stays, err = m.qemu.Has(ctx, qemuID(record.Name))
	}
	switch {
	case stays:
		return status.Errorf(codes.FailedPrecondition,
			"device %s is in a running QEMU, which may abort if it is unplugged; delete it once the VM has ended, or set qmp.unplug", record.Name)
	case errors.Is(err, context.DeadlineExceeded):
		return status.Errorf(codes.DeadlineExceeded, "unplug %s from QEMU: %v; try again once the guest runs, or has ended", record.Name, err)
	case err != nil:
		return status.Errorf(codes.Internal, "unplug %s from QEMU: %v", record.Name, err)
	}
	return nil
}

func qemuID(name string) string { return "npid-" + name }
