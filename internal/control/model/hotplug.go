package model

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/npid-project/npid/internal/control/qmp"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// memoryCheckPeriod is how soon memory that is plugged into the VM later is looked at.
const memoryCheckPeriod = 30 * time.Second

func (m *Model) hotPlugs(spec *npidv1.PcieSpec) bool {
	return m.qemu != nil && spec.GetTransport() == npidv1.Transport_TRANSPORT_VFIO_USER && spec.GetVirtualId() == 0
}

// usesMSI decides whether QEMU 11.1 can unplug a device. When it frees one with MSI-X, it takes
// the pending-bit region out of its BAR a second time, and an assertion ends the VM.
func usesMSI(spec *npidv1.PcieSpec) bool { return spec.Interrupts == npidv1.Interrupts_INTERRUPTS_MSI }

func (f *pcieFrontEnd) plug(ctx context.Context) error {
	if !f.model.hotPlugs(f.spec) {
		return nil
	}
	if err := f.model.qemu.Plug(ctx, qmp.DriveID(f.name), int(f.spec.PhysicalId), f.path()); err != nil {
		return Errorf(Internal, "plug %s into QEMU: %v", f.name, err)
	}
	f.model.checkGuestMemory()
	return nil
}

// unplug comes before the socket closes, because QEMU may abort once it has lost a device's server.
func (f *pcieFrontEnd) unplug(ctx context.Context) error {
	m := f.model
	if !f.model.hotPlugs(f.spec) {
		return nil
	}
	var stays bool
	var err error
	if m.config.QMP.Unplug || usesMSI(f.spec) {
		err = m.qemu.Unplug(ctx, qmp.DriveID(f.name))
	} else {
		stays, err = m.qemu.Has(ctx, qmp.DriveID(f.name))
	}
	switch {
	case stays:
		return Errorf(FailedPrecondition,
			"device %s has MSI-X and is in a running QEMU, which may abort if it is unplugged; delete it once the VM has ended, or set qmp.unplug", f.name)
	case errors.Is(err, context.DeadlineExceeded):
		return Errorf(DeadlineExceeded, "unplug %s from QEMU: %v; try again once the guest runs, or has ended", f.name, err)
	case err != nil:
		return Errorf(Internal, "unplug %s from QEMU: %v", f.name, err)
	}
	return nil
}

// watchGuestMemory leaves QEMU's monitor alone while no device is plugged in.
func (m *Model) watchGuestMemory() {
	plugged := func(d *device) (is bool) {
		m.read(func() { is = m.hotPlugs(d.record.Spec.GetPcie()) || d.kind == &virtioKind })
		return is
	}
	for running := m.qemu != nil; running; running = m.sleep(memoryCheckPeriod) {
		if slices.ContainsFunc(m.allDevices(), plugged) || len(m.qemu.UnsharedMemory()) > 0 {
			m.checkGuestMemory()
		}
	}
}

func (m *Model) checkGuestMemory() {
	known := m.memoryProblems()
	if err := m.qemu.CheckMemory(m.ctx); err != nil {
		m.log.Debug("cannot check the VM's memory", zap.Error(err))
	}
	for _, problem := range m.memoryProblems() {
		if !slices.Contains(known, problem) {
			m.log.Error(problem)
		}
	}
}

func (m *Model) memoryProblems() (problems []string) {
	if m.qemu == nil {
		return nil
	}
	for _, id := range m.qemu.UnsharedMemory() {
		problems = append(problems, fmt.Sprintf(
			"the VM's memory backend %q lacks share=on: I/O to or from it fails or, if it is a file, silently moves wrong data", id))
	}
	return problems
}
