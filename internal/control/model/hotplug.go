package model

import (
	"context"
	"errors"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func (f *pcieFrontEnd) hotPlugs() bool {
	return f.model.qemu != nil && f.spec.Transport == npidv1.Transport_TRANSPORT_VFIO_USER && f.spec.VirtualId == 0
}

func (f *pcieFrontEnd) plug(ctx context.Context) error {
	if !f.hotPlugs() {
		return nil
	}
	if err := f.model.qemu.Plug(ctx, qemuID(f.name), int(f.spec.PhysicalId), f.path()); err != nil {
		return Errorf(Internal, "plug %s into QEMU: %v", f.name, err)
	}
	return nil
}

// unplug comes before the socket closes, because QEMU may abort once it has lost a device's server.
func (f *pcieFrontEnd) unplug(ctx context.Context) error {
	m := f.model
	if !f.hotPlugs() {
		return nil
	}
	var stays bool
	var err error
	if m.config.QMP.Unplug {
		err = m.qemu.Unplug(ctx, qemuID(f.name))
	} else {
		stays, err = m.qemu.Has(ctx, qemuID(f.name))
	}
	switch {
	case stays:
		return Errorf(FailedPrecondition,
			"device %s is in a running QEMU, which may abort if it is unplugged; delete it once the VM has ended, or set qmp.unplug", f.name)
	case errors.Is(err, context.DeadlineExceeded):
		return Errorf(DeadlineExceeded, "unplug %s from QEMU: %v; try again once the guest runs, or has ended", f.name, err)
	case err != nil:
		return Errorf(Internal, "unplug %s from QEMU: %v", f.name, err)
	}
	return nil
}

func qemuID(name string) string { return "npid-" + name }
