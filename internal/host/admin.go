package host

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/npid-project/npid/nvme"
)

// Admin runs an admin command. Data, if any, is sent or filled as the opcode
// says; with none the PRPs stay as given. A status other than success is an nvme.StatusError.
func (c *Controller) Admin(ctx context.Context, command nvme.Command, data []byte) (nvme.Completion, error) {
	if c.admin == nil {
		return nvme.Completion{}, c.errNoAdminQueue()
	}
	return c.admin.do(ctx, command, data)
}

// StartAdmin submits an admin command without data, and does not wait. An
// Asynchronous Event Request may then be waited for without any timeout.
func (c *Controller) StartAdmin(ctx context.Context, command nvme.Command) (*Pending, error) {
	if c.admin == nil {
		return nil, c.errNoAdminQueue()
	}
	p, err := c.admin.start(ctx, command, nil)
	if err == nil {
		p.patient = command.Opcode == nvme.AdminAsyncEvent
	}
	return p, err
}

// Identify returns one Identify data structure.
func (c *Controller) Identify(ctx context.Context, cns uint8, nsid uint32) ([]byte, error) {
	data := make([]byte, nvme.IdentifyBytes)
	if _, err := c.Admin(ctx, nvme.Command{Opcode: nvme.AdminIdentify, NSID: nsid, CDW10: uint32(cns)}, data); err != nil {
		return nil, fmt.Errorf("identify (CNS %#02x, namespace %d): %w", cns, nsid, err)
	}
	return data, nil
}

func (c *Controller) identify(ctx context.Context, cns uint8, nsid uint32, layout any) error {
	data, err := c.Identify(ctx, cns, nsid)
	if err != nil {
		return err
	}
	return nvme.Unmarshal(data, layout)
}

// Log fills layout from the start of one of the controller's log pages.
func (c *Controller) Log(ctx context.Context, page uint8, layout any) error {
	data := make([]byte, binary.Size(layout))
	if _, err := c.Admin(ctx, nvme.GetLogPage(page, nvme.AllNamespaces, 0, len(data)), data); err != nil {
		return fmt.Errorf("read log page %#02x: %w", page, err)
	}
	return nvme.Unmarshal(data, layout)
}

// SMART returns the health log.
func (c *Controller) SMART(ctx context.Context) (log nvme.SMARTLog, err error) {
	err = c.Log(ctx, nvme.LogSMART, &log)
	return log, err
}

// ActiveNamespaces returns the IDs of the namespaces, in order.
func (c *Controller) ActiveNamespaces(ctx context.Context) (ids []uint32, err error) {
	if c.virtio != nil {
		return []uint32{1}, nil
	}
	var page [nvme.IdentifyBytes / 4]uint32
	if err := c.identify(ctx, nvme.CNSActiveNamespaces, 0, &page); err != nil {
		return nil, err
	}
	for _, id := range page {
		if id != 0 {
			ids = append(ids, id)
		}
	}
	return ids, nil
}

// Namespace describes a namespace as it was when it was identified.
type Namespace struct {
	ID         uint32
	BlockBytes int
	Blocks     uint64
	ReadOnly   bool
	UUID       [16]byte // zero if it has none
	Identity   nvme.IdentifyNamespace
}

// Bytes is the namespace's size.
func (ns *Namespace) Bytes() int64 { return int64(ns.Blocks) * int64(ns.BlockBytes) }

// Command returns a command on a range of the namespace's blocks.
func (ns *Namespace) Command(opcode uint8, lba uint64, blocks int) nvme.Command {
	command := nvme.Command{Opcode: opcode, NSID: ns.ID}
	command.SetRange(lba, uint32(blocks))
	return command
}

// Namespace identifies an active namespace. ID 0 means the first.
func (c *Controller) Namespace(ctx context.Context, id uint32) (*Namespace, error) {
	if c.virtio != nil {
		return c.virtio.namespace(id)
	}
	if id == 0 {
		ids, err := c.ActiveNamespaces(ctx)
		if err != nil {
			return nil, err
		}
		if len(ids) == 0 {
			return nil, errors.New("the controller has no namespace: attach a volume")
		}
		id = ids[0]
	}
	ns := &Namespace{ID: id}
	if err := c.identify(ctx, nvme.CNSNamespace, id, &ns.Identity); err != nil {
		return nil, err
	}
	if ns.Identity.NSZE == 0 {
		return nil, fmt.Errorf("namespace %d is not active", id)
	}
	format := ns.Identity.Format()
	if format.MS != 0 || format.LBADS < 9 || format.LBADS > 12 {
		return nil, fmt.Errorf("namespace %d has blocks of 2^%d+%d bytes, which the driver cannot use", id, format.LBADS, format.MS)
	}
	ns.BlockBytes, ns.Blocks, ns.ReadOnly = 1<<format.LBADS, ns.Identity.NSZE, ns.Identity.NSATTR&1 != 0
	descriptors, err := c.Identify(ctx, nvme.CNSNamespaceDescriptors, id)
	if err != nil {
		return nil, err
	}
	copy(ns.UUID[:], FindDescriptor(descriptors, nvme.DescriptorUUID))
	return ns, nil
}

// FindDescriptor returns one identifier from a namespace's descriptor list, or nil.
func FindDescriptor(list []byte, kind uint8) []byte {
	for len(list) >= 4 && list[0] != 0 {
		end := min(4+int(list[1]), len(list))
		if list[0] == kind {
			return list[4:end]
		}
		list = list[end:]
	}
	return nil
}
