package tcp

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/npid-project/npid/nvme"
)

// maxNamespaces bounds the list that a target can make us keep.
const maxNamespaces = 1 << 20

func (c *Controller) identifyData(ctx context.Context, cns uint8, nsid uint32) ([]byte, error) {
	data := make([]byte, nvme.IdentifyBytes)
	_, err := c.execute(ctx, "Identify", nvme.Command{Opcode: nvme.AdminIdentify, NSID: nsid, CDW10: uint32(cns)}, data)
	return data, err
}

// IdentifyNamespace describes a namespace. An inactive one is all zeroes (NVMe 1.4, 5.15.2.1).
func (c *Controller) IdentifyNamespace(ctx context.Context, nsid uint32) (*nvme.IdentifyNamespace, error) {
	data, err := c.identifyData(ctx, nvme.CNSNamespace, nsid)
	if err != nil {
		return nil, err
	}
	namespace := new(nvme.IdentifyNamespace)
	return namespace, nvme.Unmarshal(data, namespace)
}

// ActiveNamespaces lists the ids of the active namespaces, in ascending order (NVMe 1.4, 5.15.2).
func (c *Controller) ActiveNamespaces(ctx context.Context) ([]uint32, error) {
	var active []uint32
	for last := uint32(0); len(active) < maxNamespaces; {
		page, err := c.identifyData(ctx, nvme.CNSActiveNamespaces, last)
		if err != nil {
			return nil, err
		}
		for ; len(page) > 0; page = page[4:] {
			nsid := binary.LittleEndian.Uint32(page)
			if nsid == 0 {
				return active, nil
			}
			if nsid <= last {
				return nil, errors.New("the target's list of namespaces is out of order")
			}
			active, last = append(active, nsid), nsid
		}
	}
	return nil, fmt.Errorf("the target lists over %d namespaces", maxNamespaces)
}

// NamespaceIDs are a namespace's identification descriptors. An absent one is zero.
type NamespaceIDs struct {
	UUID  [16]byte
	NGUID [16]byte
	EUI64 [8]byte
	// CommandSet is the Command Set Identifier. Zero is the NVM Command Set.
	CommandSet uint8
}

// NamespaceIDs reads a namespace's descriptors (NVMe 1.4, 5.15.2). A target older than NVMe 1.3 has none.
func (c *Controller) NamespaceIDs(ctx context.Context, nsid uint32) (NamespaceIDs, error) {
	data, err := c.identifyData(ctx, nvme.CNSNamespaceDescriptors, nsid)
	if hasStatus(err, nvme.InvalidField) {
		return NamespaceIDs{}, nil
	}
	if err != nil {
		return NamespaceIDs{}, err
	}
	return parseDescriptors(data)
}

func parseDescriptors(data []byte) (ids NamespaceIDs, err error) {
	const headerBytes = 4
	var commandSet [1]byte
	fields := map[uint8][]byte{
		nvme.DescriptorUUID: ids.UUID[:], nvme.DescriptorNGUID: ids.NGUID[:], nvme.DescriptorEUI64: ids.EUI64[:],
		nvme.DescriptorCommandSet: commandSet[:],
	}
	for len(data) >= headerBytes && data[1] != 0 {
		field, known := fields[data[0]]
		size := int(data[1])
		if headerBytes+size > len(data) || known && size != len(field) {
			return NamespaceIDs{}, fmt.Errorf("a namespace descriptor of type %d is %d bytes long", data[0], size)
		}
		copy(field, data[headerBytes:])
		data = data[headerBytes+size:]
	}
	ids.CommandSet = commandSet[0]
	return ids, nil
}
