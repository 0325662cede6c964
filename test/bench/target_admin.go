package main

import (
	"github.com/google/uuid"

	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/tcp/pdu"
)

const (
	targetNQN = "nqn.2026-01.org.npid:bench"
	// targetNamespaces is one for the load, and one for each idle device.
	targetNamespaces = 1 + idleDevices
	targetQueues     = 16
)

// adminState is what Fabrics commands have set.
type adminState struct {
	isAdminQueue  bool
	queueID       uint16
	controllerID  uint16
	configuration uint32
}

func namespaceID(nsid uint32) uuid.UUID {
	return uuid.NewSHA1(uuid.NameSpaceOID, []byte{byte(nsid)})
}

// administer answers as much of the admin and Fabrics command sets as a host needs to connect.
func (c *connection) administer(command *nvme.Command) {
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
		return
	default:
		status = nvme.InvalidField
	}
	wire := make([]byte, len(data)+pdu.MaxDataOffset+pdu.DigestBytes)
	if data != nil {
		frame := c.tx.PutData(wire, pdu.Transfer{CID: command.CID, Length: uint32(len(data))}, pdu.FlagLast)
		copy(frame.Data(wire), data)
		frame.PutDataDigest(wire, pdu.Digest(data))
		c.backlog = append(c.backlog, wire[:frame.Bytes]...)
	}
	completion.SQID = c.admin.queueID
	completion.SetStatus(status)
	c.backlog = append(c.backlog, wire[:c.tx.PutResponse(wire, &completion).Bytes]...)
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
			SQES: 0x66, CQES: 0x44, MAXCMD: queueEntries, NN: targetNamespaces, SGLS: sglsWithOffsets,
			IOCCSZ: (nvme.CommandBytes + inCapsuleBytes) / 16, IORCSZ: 1, MSDBD: 1,
		}
		nvme.PutASCII(id.SN[:], "1")
		nvme.PutASCII(id.MN[:], "npid benchmark")
		copy(id.SUBNQN[:], targetNQN)
		return nvme.Marshal(&id)
	case nvme.CNSNamespace:
		id := nvme.IdentifyNamespace{NSZE: volumeBlocks, NCAP: volumeBlocks}
		id.LBAF[0].LBADS = 12
		return nvme.Marshal(&id)
	case nvme.CNSActiveNamespaces:
		var list [nvme.IdentifyBytes / 4]uint32
		for i := 0; nsid < targetNamespaces; i++ {
			nsid++
			list[i] = nsid
		}
		return nvme.Marshal(&list)
	case nvme.CNSNamespaceDescriptors:
		id, page := namespaceID(nsid), make([]byte, nvme.IdentifyBytes)
		page[0], page[1] = nvme.DescriptorUUID, byte(copy(page[4:], id[:]))
		return page
	}
	return nil
}
