package main

import (
	"bytes"
	"fmt"
	"strconv"

	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/tcp/pdu"
)

const (
	targetQueues = 16
	// The place of the subsystem's name in a Connect command's data.
	connectSubNQN, connectHostNQN = 256, 512
)

// adminState is what Fabrics commands have set.
type adminState struct {
	isAdminQueue  bool
	queueID       uint16
	controllerID  uint16
	configuration uint32
}

// administer answers as much of the admin and Fabrics command sets as a host needs to connect.
func (c *connection) administer(command *nvme.Command, inCapsule []byte) error {
	if command.Opcode == nvme.OpFabrics && uint8(command.NSID) == nvme.FabricsConnect {
		name := bytes.TrimRight(inCapsule[connectSubNQN:connectHostNQN], "\x00")
		if c.subsystem = c.subsystems[string(name)]; c.subsystem == nil {
			return fmt.Errorf("there is no subsystem %q", name)
		}
	}
	var data []byte
	completion, status := nvme.Completion{CID: command.CID}, nvme.Success
	switch command.Opcode {
	case nvme.OpFabrics:
		completion.Result = c.fabrics(command)
	case nvme.AdminIdentify:
		if data = c.identify(uint8(command.CDW10), command.NSID); data == nil {
			status = nvme.InvalidField
		}
	case nvme.AdminSetFeatures, nvme.AdminGetFeatures:
		if uint8(command.CDW10) == nvme.FeatureNumberOfQueues {
			completion.Result = (targetQueues-1)<<16 | (targetQueues - 1)
		} else if command.Opcode == nvme.AdminGetFeatures {
			status = nvme.InvalidField
		}
	case nvme.AdminKeepAlive:
	case nvme.AdminAsyncEvent:
		return nil
	default:
		status = nvme.InvalidField
	}
	wire := make([]byte, len(data)+pdu.MaxDataOffset+pdu.DigestBytes)
	if data != nil {
		frame := c.tx.PutData(wire, pdu.Transfer{CID: command.CID, Length: uint32(len(data))}, pdu.FlagLast)
		copy(frame.Data(wire), data)
		frame.PutDataDigest(wire, pdu.Digest(data))
		c.enqueue(wire[:frame.Bytes])
	}
	completion.SQID = c.admin.queueID
	completion.SetStatus(status)
	c.enqueue(wire[:c.tx.PutResponse(wire, &completion).Bytes])
	return nil
}

func (c *connection) fabrics(command *nvme.Command) (result uint64) {
	a := &c.admin
	switch uint8(command.NSID) {
	case nvme.FabricsConnect:
		a.queueID = uint16(command.CDW10 >> 16)
		if a.isAdminQueue = a.queueID == 0; a.isAdminQueue {
			c.controllers++
			a.controllerID = c.controllers
		}
		return uint64(a.controllerID)
	case nvme.FabricsPropertySet:
		a.configuration = command.CDW12
	case nvme.FabricsPropertyGet:
		return a.property(command.CDW11)
	}
	return 0
}

func (a *adminState) property(offset uint32) (value uint64) {
	switch offset {
	case nvme.RegCAP:
		return nvme.CAPCommandSetNVM | 30<<nvme.CAPTimeoutShift | nvme.CAPContiguous | (queueEntries - 1)
	case nvme.RegVS:
		return uint64(nvme.Version14)
	case nvme.RegCC:
		return uint64(a.configuration)
	case nvme.RegCSTS:
		if a.configuration&nvme.CCShutdownMask != 0 {
			value = uint64(nvme.CSTSShutdownComplete)
		}
		return value | uint64(a.configuration&nvme.CCEnable)
	}
	return 0
}

func (c *connection) identify(cns uint8, nsid uint32) []byte {
	switch cns {
	case nvme.CNSController:
		const sglsWithOffsets = 1<<20 | 1
		id := nvme.IdentifyController{
			MDTS: 5, CNTLID: c.admin.controllerID, VER: nvme.Version14, CNTRLTYPE: 1, KAS: 10,
			SQES: 0x66, CQES: 0x44, MAXCMD: queueEntries, NN: c.subsystem.namespaces, SGLS: sglsWithOffsets,
			IOCCSZ: (nvme.CommandBytes + inCapsuleBytes) / 16, IORCSZ: 1, MSDBD: 1,
		}
		nvme.PutASCII(id.SN[:], strconv.Itoa(c.subsystem.serial))
		nvme.PutASCII(id.MN[:], "npid benchmark")
		copy(id.SUBNQN[:], c.subsystem.nqn)
		return nvme.Marshal(&id)
	case nvme.CNSNamespace:
		sectors := uint64(volumeBlocks) << c.subsystem.sectorShift
		id := nvme.IdentifyNamespace{NSZE: sectors, NCAP: sectors}
		id.LBAF[0].LBADS = uint8(12 - c.subsystem.sectorShift)
		return nvme.Marshal(&id)
	case nvme.CNSActiveNamespaces:
		var list [nvme.IdentifyBytes / 4]uint32
		for i := 0; nsid < c.subsystem.namespaces; i++ {
			nsid++
			list[i] = nsid
		}
		return nvme.Marshal(&list)
	case nvme.CNSNamespaceDescriptors:
		id, page := export{c.subsystem, nsid}.id(), make([]byte, nvme.IdentifyBytes)
		page[0], page[1] = nvme.DescriptorUUID, byte(copy(page[4:], id[:]))
		return page
	}
	return nil
}
