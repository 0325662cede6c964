package npi

import (
	"testing"

	"github.com/npid-project/npid/nvme"
)

func TestConfigurationSpace(t *testing.T) {
	r := newRig(t)
	equal(t, "the class", r.readConfig(0x08)>>8, 0x010802)

	found := map[uint8]uint64{}
	for at := uint64(r.readConfig(0x34)); at != 0; at = uint64(r.readConfig(at) >> 8 & 0xff) {
		found[uint8(r.readConfig(at))] = at
	}
	equal(t, "the number of capabilities", len(found), 3)
	equal(t, "the number of vectors", r.readConfig(found[0x11])>>16&0x7ff+1, MaxQueues+1)
	equal(t, "the FLR bit", r.readConfig(found[0x10]+4)>>28&1, 1)

	r.writeConfig(found[0x01]+4, 3)
	r.writeConfig(found[0x01]+4, 1)
	equal(t, "the power state, after one that is not supported", r.readConfig(found[0x01]+4)&3, 3)

	for offset := uint64(0); offset < 0x40; offset += 2 {
		r.writeConfig(offset, 0xffff)
	}
	equal(t, "the ids", r.readConfig(0), deviceID<<16|vendorID)
	equal(t, "BAR0, when sized", r.readConfig(0x10), 0xffffc004)
	equal(t, "BAR2, when sized", r.readConfig(0x18), 0)
	equal(t, "the first extended capability", r.readConfig(0x100), 0)
	equal(t, "what lies beyond", r.readConfig(ConfigBytes), 0xffffffff)

	r.writeConfig(found[0x10]+8, 1<<15)
	equal(t, "the command register after FLR", uint16(r.readConfig(4)), 0)
	equal(t, "CSTS after FLR", r.read(nvme.RegCSTS), 0)
	equal(t, "ASQ after FLR", r.read(nvme.RegASQ), 0)
	r.enable()
}

func TestDisableAndEnableWithoutWaiting(t *testing.T) {
	r := newRig(t)
	r.device.Stall()
	r.createPair(2, 8).submit(flush)
	r.settle()
	r.f.WriteBAR0(nvme.RegCC, le.AppendUint32(nil, 0))
	equal(t, "CSTS while a command may touch memory", r.read(nvme.RegCSTS), nvme.CSTSReady)
	r.write(nvme.RegCC, nvme.CCEnable|nvme.CCEntrySizes)
	equal(t, "CSTS", r.read(nvme.RegCSTS), nvme.CSTSReady)
	equal(t, "the number of queues", r.f.status().Queues, 0)
	equal(t, "the number of requests in the device", r.device.Stalled(), 0)
}

func TestShutdownWaitsForTheFlushButTheLinkDoesNot(t *testing.T) {
	r := newRig(t)
	address, _ := r.alloc(page)
	r.mustAdmin(nvme.Command{Opcode: nvme.AdminIdentify, CDW10: uint32(nvme.CNSController), PRP1: address})
	equal(t, "an unflushed write", r.createPair(3, 4).status(blockIO(nvme.OpWrite, 0, address)), nvme.Success)
	r.device.Stall()
	r.write(nvme.RegCC, nvme.CCEnable|nvme.CCEntrySizes|nvme.CCShutdownNormal)
	r.settle()
	equal(t, "CSTS", r.read(nvme.RegCSTS), nvme.CSTSReady|nvme.CSTSShutdownBusy)
	r.restart()
	r.settle()
	equal(t, "CSTS after a crash", r.read(nvme.RegCSTS), nvme.CSTSReady|nvme.CSTSShutdownBusy)
	r.device.Release()
	r.settle()
	equal(t, "CSTS", r.read(nvme.RegCSTS), nvme.CSTSReady|nvme.CSTSShutdownComplete)
	r.enable()
}

func TestINTxLevel(t *testing.T) {
	r := newRig(t)
	sq := r.createPair(2, 8)
	equal(t, "the level at rest", r.f.INTxAsserted(), false)
	sq.submit(flush)
	r.settle()
	equal(t, "the level", r.f.INTxAsserted(), true)

	r.write(nvme.RegINTMS, 1)
	equal(t, "the level when masked", r.f.INTxAsserted(), false)
	r.write(nvme.RegINTMC, 1)
	r.writeConfig(configCommand, commandBusMaster|commandNoINTx)
	equal(t, "the level when disabled", r.f.INTxAsserted(), false)
	equal(t, "the status bit when disabled", r.readConfig(configCommand)>>16&statusINTx, statusINTx)
	r.writeConfig(configCommand, commandBusMaster)
	r.writeConfig(configMSIXControl, msixEnable)
	equal(t, "the level with MSI-X", r.f.INTxAsserted(), false)
	r.writeConfig(configMSIXControl, 0)

	equal(t, "the level", r.f.INTxAsserted(), true)
	sq.cq.collect()
	equal(t, "the level once the completion is read", r.f.INTxAsserted(), false)
}

func TestINTxMakesAHostWithShadowDoorbellsRing(t *testing.T) {
	r := doorbellKinds["shadow"](t)
	sq := r.createPair(2, 8)
	for range 3 {
		sq.submit(flush)
		r.until("the pin to rise", r.f.INTxAsserted)
		sq.cq.collect()
		equal(t, "the doorbell in BAR0", r.f.block.doorbells[cqDoorbell(2)].Load(), sq.cq.head)
	}
}

func TestPropertyGetReadsRegisters(t *testing.T) {
	r := newRig(t)
	get := func(size, offset uint32) nvme.Command {
		return nvme.Command{Opcode: nvme.OpFabrics, NSID: uint32(nvme.FabricsPropertyGet), CDW10: size, CDW11: offset}
	}
	equal(t, "CAP", r.mustAdmin(get(1, nvme.RegCAP)).Result, capabilities)
	equal(t, "VS", r.mustAdmin(get(0, nvme.RegVS)).Result, uint64(nvme.Version14))
	for _, bad := range []nvme.Command{get(2, 0), get(1, 4), get(0, nvme.RegDoorbells)} {
		equal(t, "the status", r.admin.status(bad), nvme.InvalidField)
	}
	equal(t, "the status of Property Set", r.admin.status(nvme.Command{Opcode: nvme.OpFabrics}), nvme.InvalidOpcode)
}
