package remote

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/google/uuid"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/tcp"
)

// refused reports whether err is a status from the controller, which is therefore still there.
func refused(err error) bool { return errors.As(err, new(nvme.StatusError)) }

// namespace is what Identify says of an active namespace.
type namespace struct {
	nsid        uint32
	nguid       [16]byte
	uuid        [16]byte
	eui64       [8]byte
	format      nvme.LBAFormat
	blocks      uint64
	anaGroup    uint32
	readOnly    bool
	shared      bool // other controllers may have it too
	commandSet  uint8
	rescap      uint8
	geometry    bdev.Geometry
	fusedBlocks uint32
}

// nsattrWriteProtected is a bit of NSATTR (NVMe 1.4, 5.15.2.1).
const nsattrWriteProtected = 1 << 0

// identifyNamespace returns nil if nsid is not active.
func identifyNamespace(ctx context.Context, c *tcp.Controller, nsid uint32) (*namespace, error) {
	id, err := c.IdentifyNamespace(ctx, nsid)
	if refused(err) { // A namespace of another command set may have only descriptors.
		id, err = new(nvme.IdentifyNamespace), nil
	}
	if err != nil {
		return nil, fmt.Errorf("namespace %d: %w", nsid, err)
	}
	ids, err := c.NamespaceIDs(ctx, nsid)
	if err != nil && c.Err() == nil && ctx.Err() == nil && !errors.Is(err, accel.ErrDigest) {
		return nil, nil // It has just gone, or its list is malformed. The other namespaces can still be used.
	}
	if err != nil {
		return nil, fmt.Errorf("identifiers of namespace %d: %w", nsid, err)
	}
	if id.NSZE == 0 && ids.CommandSet == commandSetNVM {
		return nil, nil
	}
	return &namespace{
		nsid: nsid, nguid: cmp.Or(id.NGUID, ids.NGUID), uuid: ids.UUID, eui64: cmp.Or(id.EUI64, ids.EUI64),
		format: id.Format(), blocks: id.NSZE, anaGroup: id.ANAGRPID, readOnly: id.NSATTR&nsattrWriteProtected != 0,
		geometry: geometryOf(id, c.Info()), commandSet: ids.CommandSet, rescap: id.RESCAP, fusedBlocks: fusedBlocksOf(id, c.Info()),
		shared: id.NMIC&nmicShared != 0 && c.Info().Identify.CMIC&cmicManyControllers != 0,
	}, nil
}

func (ns *namespace) hasID(id [16]byte) bool { return ns != nil && (ns.nguid == id || ns.uuid == id) }

// Command Set Identifiers (NVMe 2.1, Command Set Identifiers).
const (
	commandSetNVM      = 0
	commandSetKeyValue = 1
	commandSetZoned    = 2
)

// checkAttach fails for a namespace that cannot become a new volume. A zoned one that is attached already stays,
// since it can be read.
func (ns *namespace) checkAttach() error {
	if ns.commandSet == commandSetZoned {
		return fmt.Errorf("%w: namespace %d is zoned, so its blocks cannot be written in any order", ErrUnsupported, ns.nsid)
	}
	_, err := ns.blockBytes()
	return err
}

// blockBytes fails for a format whose blocks cannot be passed to a host as they are.
func (ns *namespace) blockBytes() (int, error) {
	switch {
	case ns.commandSet == commandSetKeyValue:
		return 0, fmt.Errorf("%w: namespace %d holds keys and values, not blocks", ErrUnsupported, ns.nsid)
	case ns.commandSet != commandSetNVM && ns.commandSet != commandSetZoned:
		return 0, fmt.Errorf("%w: namespace %d has command set %d, not the NVM Command Set", ErrUnsupported, ns.nsid, ns.commandSet)
	case ns.format.MS != 0:
		return 0, fmt.Errorf("%w: namespace %d has %d bytes of metadata in each block", ErrUnsupported, ns.nsid, ns.format.MS)
	case ns.format.LBADS != 9 && ns.format.LBADS != 12:
		return 0, fmt.Errorf("%w: namespace %d has blocks of 2^%d bytes, not 512 or 4096", ErrUnsupported, ns.nsid, ns.format.LBADS)
	case ns.blocks == 0 || ns.blocks > maxBlocks:
		return 0, fmt.Errorf("%w: namespace %d claims %d blocks", ErrUnsupported, ns.nsid, ns.blocks)
	}
	return 1 << ns.format.LBADS, nil
}

// maxBlocks keeps byte offsets within an int64.
const maxBlocks = 1 << 50

// check compares ns with the stored identity. An identifier that the target has gained since is no mismatch.
func (ns *namespace) check(expected *Identity) error {
	blockBytes, err := ns.blockBytes()
	switch {
	case expected.NGUID != [16]byte{} && expected.NGUID != ns.nguid:
		return fmt.Errorf("%w: NSID %d has NGUID %x, not %x", ErrChanged, ns.nsid, ns.nguid, expected.NGUID)
	case expected.UUID != [16]byte{} && expected.UUID != ns.uuid:
		return fmt.Errorf("%w: NSID %d has UUID %s, not %s", ErrChanged, ns.nsid, uuid.UUID(ns.uuid), uuid.UUID(expected.UUID))
	case expected.EUI64 != [8]byte{} && expected.EUI64 != ns.eui64:
		return fmt.Errorf("%w: NSID %d has EUI-64 %x, not %x", ErrChanged, ns.nsid, ns.eui64, expected.EUI64)
	case err == nil && blockBytes != expected.BlockBytes:
		return fmt.Errorf("%w: NSID %d has blocks of %d bytes, not %d", ErrChanged, ns.nsid, blockBytes, expected.BlockBytes)
	}
	return err
}

// changedNamespaces reads and clears the Changed Namespace List (NVMe 1.4, 5.14.1.4). all means that any namespace
// may have changed.
func changedNamespaces(ctx context.Context, c *tcp.Controller) (changed []uint32, all bool, err error) {
	log := make([]byte, nvme.IdentifyBytes)
	if err := c.ReadLog(ctx, nvme.LogChangedNamespaces, nvme.AllNamespaces, log); err != nil && !refused(err) {
		return nil, false, err
	}
	for ; len(log) > 0 && binary.LittleEndian.Uint32(log) != 0; log = log[nsidBytes:] {
		changed = append(changed, binary.LittleEndian.Uint32(log))
	}
	return changed, len(changed) == 0 || changed[0] == nvme.AllNamespaces, nil
}
