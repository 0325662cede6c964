package model

import (
	"context"
	"strings"

	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvmf"
)

const maxSerialBytes = 20

// The keys of the locks on what a caller chose.
type (
	chosenNQN    string
	chosenSerial string
)

// check looks at the fields that a face may set.
func (r *DeviceRequest) check() error {
	notASCII := func(c rune) bool { return c < ' ' || c > '~' }
	// A host pads and trims a serial number, so two that differ in their spaces would be the same to it.
	if len(r.Serial) > maxSerialBytes || strings.ContainsFunc(r.Serial, notASCII) || strings.TrimSpace(r.Serial) != r.Serial {
		return Invalidf("serial", "want up to %d printable ASCII characters, with no space at either end", maxSerialBytes)
	}
	switch err := nvmf.CheckNQN(r.NQN); {
	case r.NQN == "":
	case err != nil:
		return Invalidf("nqn", "%v", err)
	case r.NQN == nvme.DiscoveryNQN:
		return Invalidf("nqn", "that is the discovery service's name")
	case r.spec.GetVirtioBlk() != nil:
		return Invalidf("nqn", "a virtio-blk device has none")
	case r.spec.GetTcp() != nil && r.NQN != r.name:
		return Invalidf("nqn", "a TCP subsystem's NQN is its subnqn")
	}
	return checkLabels(r.Labels)
}

// claimIdentity keeps a new device's NQN and serial number from other new devices, until release.
func (m *Model) claimIdentity(ctx context.Context, r *DeviceRequest) (release func(), err error) {
	held := new(rollback)
	for _, key := range []any{chosenNQN(r.NQN), chosenSerial(r.Serial)} {
		if key == chosenNQN("") || key == chosenSerial("") {
			continue
		}
		unlock, err := m.lock(ctx, key)
		if err != nil {
			held.run()
			return nil, err
		}
		held.add(unlock)
	}
	if err := m.checkIdentityIsFree(r); err != nil {
		held.run()
		return nil, err
	}
	return held.run, nil
}

// checkIdentityIsFree matters because a host takes two drives with one name for two paths to one drive.
func (m *Model) checkIdentityIsFree(r *DeviceRequest) (err error) {
	m.read(func() {
		for _, d := range m.devices {
			switch {
			case d.name == r.name:
			case r.NQN != "" && d.record.NQN == r.NQN:
				err = &Error{Kind: AlreadyExists, Field: "nqn", Message: "device " + d.name + " has " + r.NQN}
			case r.Serial != "" && d.record.Serial == r.Serial:
				err = &Error{Kind: AlreadyExists, Field: "serial", Message: "device " + d.name + " has " + r.Serial}
			}
		}
	})
	return err
}
