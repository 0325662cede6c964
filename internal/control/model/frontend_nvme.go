package model

import (
	"github.com/google/uuid"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/internal/control/store"
	"github.com/npid-project/npid/nvmf"
)

// namespaces is the part that both NVMe front ends have: a disk's slot is its NSID.
type namespaces struct{ subsystem *nvmf.Subsystem }

func newNamespaces(record store.Device) (namespaces, error) {
	subsystem, err := nvmf.NewSubsystem(nvmf.SubsystemConfig{NQN: record.NQN, Serial: record.Serial, Model: record.Model, ControllerID: record.ControllerID})
	return namespaces{subsystem}, err
}

func (n namespaces) add(nsid uint32, id uuid.UUID, disk *bdev.Disk) error {
	return n.subsystem.AddDisk(nsid, id, disk)
}

func (n namespaces) addAs(nsid uint32, id uuid.UUID, shown store.Identifiers, disk *bdev.Disk) error {
	return n.subsystem.AddDiskAs(nsid, id, nvmf.Identifiers{UUID: shown.UUID, NGUID: shown.NGUID, EUI64: shown.EUI64}, disk)
}

// show gives a volume's disk to its front end. Only an NVMe one has identifiers that a caller can choose.
func (v *volume) show(disk *bdev.Disk) error {
	if front, ok := v.device.front.(interface {
		addAs(uint32, uuid.UUID, store.Identifiers, *bdev.Disk) error
	}); ok {
		return front.addAs(v.nsid, v.shownID(), v.record.Shown, disk)
	}
	return v.device.front.add(v.nsid, v.shownID(), disk)
}

func (n namespaces) remove(nsid uint32) {
	_ = n.subsystem.RemoveNamespace(nsid) // It fails only if the namespace is gone already.
}

func (n namespaces) changed(nsid uint32) { n.subsystem.NamespaceChanged(nsid) }

func (n namespaces) knownSlots() uint64 { return n.subsystem.KnownNamespaces() }
