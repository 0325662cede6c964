package npi

import (
	"encoding/binary"
	"errors"
	"fmt"

	"go.uber.org/zap"

	"github.com/npid-project/npid/hostmem"
	"github.com/npid-project/npid/internal/commit"
	"github.com/npid-project/npid/npi/internal/crash"
	"github.com/npid-project/npid/nvme"
)

const (
	// readyTimeout is CAP.TO, in half seconds (NVMe 1.4, 3.1.1). It is long so that a restart of the daemon fits, beside bootWaitLimit.
	readyTimeout = 180

	capabilities = MaxQueueEntries - 1 | nvme.CAPContiguous | readyTimeout<<nvme.CAPTimeoutShift | nvme.CAPCommandSetNVM

	registerBytes   = nvme.RegACQ + 8
	maxAdminEntries = 4096 // (NVMe 1.4, 4.1.3)
	aqaMask         = (maxAdminEntries-1)<<16 | (maxAdminEntries - 1)
	ccMask          = nvme.CCEnable | ccFixedFields | nvme.CCShutdownMask | nvme.CCEntrySizesMask
	ccFixedFields   = nvme.CCCommandSetMask | nvme.CCPageSizeMask | nvme.CCArbitrationMask // CAP offers only zero for these (NVMe 1.4, 3.1.5).
)

// ReadBAR0 reads registers (NVMe 1.4, 3.1), at any width. What is reserved reads as zero, and what lies outside as ones.
func (f *Function) ReadBAR0(offset uint64, data []byte) {
	var image [registerBytes]byte
	le, r := binary.LittleEndian, f.block.registers
	le.PutUint64(image[nvme.RegCAP:], capabilities)
	le.PutUint32(image[nvme.RegVS:], nvme.Version14)
	le.PutUint32(image[nvme.RegINTMS:], r.interruptMask)
	le.PutUint32(image[nvme.RegINTMC:], r.interruptMask)
	le.PutUint32(image[nvme.RegCC:], r.cc)
	le.PutUint32(image[nvme.RegCSTS:], r.csts)
	le.PutUint32(image[nvme.RegAQA:], r.aqa)
	le.PutUint64(image[nvme.RegASQ:], r.asq)
	le.PutUint64(image[nvme.RegACQ:], r.acq)
	readImage(data, offset, image[:], BAR0Bytes)
}

// getProperty is Property Get, which belongs to Fabrics (NVMe 2.1, 6.5). nvme-cli sends it to a PCIe
// controller when the kernel will not let it map BAR0, as Debian's will not, and effects-log fails without it.
func (f *Function) getProperty(r *request) nvme.Status {
	size, offset := r.Command.CDW10&7, uint64(r.Command.CDW11)
	switch {
	case uint8(r.Command.NSID) != nvme.FabricsPropertyGet: // The command's type lies where the NSID would.
		return nvme.InvalidOpcode
	case size > 1 || offset%(4<<size) != 0 || offset >= registerBytes:
		return nvme.InvalidField
	}
	var value [8]byte
	f.ReadBAR0(offset, value[:4<<size])
	r.Result = binary.LittleEndian.Uint64(value[:])
	r.finish()
	return nvme.Success
}

// readImage reads from a space of size bytes, which starts with image and goes on with zeroes.
func readImage(data []byte, offset uint64, image []byte, size uint64) {
	if offset > size || uint64(len(data)) > size-offset {
		for i := range data {
			data[i] = 0xff
		}
		return
	}
	clear(data)
	if offset < uint64(len(image)) {
		copy(data, image[offset:])
	}
}

// WriteBAR0 writes registers or doorbells. It ignores all but aligned writes of 4 or 8 bytes (NVMe 1.4, Controller Registers).
func (f *Function) WriteBAR0(offset uint64, data []byte) {
	if offset%4 != 0 || offset >= BAR0Bytes || len(data) != 4 && len(data) != 8 {
		return
	}
	for ; len(data) > 0; offset, data = offset+4, data[4:] {
		value := binary.LittleEndian.Uint32(data)
		if offset >= nvme.RegDoorbells && offset < nvme.RegDoorbells+DoorbellBytes {
			f.writeDoorbell(int(offset-nvme.RegDoorbells)/4, value)
		} else {
			f.writeRegister(offset, value)
		}
	}
}

// writeDoorbell reports a write for a queue that does not exist as an asynchronous event (NVMe 1.4, 5.2).
func (f *Function) writeDoorbell(index int, value uint32) {
	var cq *completionQueue
	if index < doorbellCount {
		cq = f.bellOwners[index].Load()
	}
	if cq == nil {
		if f.block.registers.running != 0 {
			f.controller.ReportInvalidDoorbell()
		}
		return
	}
	defer f.memory.Contain(hostmem.PanicOnFault())
	bells := f.doorbells()
	bells.register(index).Store(value)
	if cq.placement.Poller() == f.config.Home {
		cq.task.Activate()
	} else {
		cq.wake()
	}
}

func (f *Function) writeRegister(offset uint64, value uint32) {
	const high, pageMask = 0xffffffff << 32, nvme.PageBytes - 1
	r := f.block.registers
	switch offset {
	case nvme.RegINTMS: // (NVMe 1.4, 3.1.3 and 3.1.4)
		r.interruptMask |= value
	case nvme.RegINTMC:
		r.interruptMask &^= value
	case nvme.RegCC:
		f.writeCC(value & ccMask)
	case nvme.RegAQA:
		r.aqa = value & aqaMask
	case nvme.RegASQ:
		r.asq = r.asq&high | uint64(value&^pageMask)
	case nvme.RegASQ + 4:
		r.asq = r.asq&^high | uint64(value)<<32
	case nvme.RegACQ:
		r.acq = r.acq&high | uint64(value&^pageMask)
	case nvme.RegACQ + 4:
		r.acq = r.acq&^high | uint64(value)<<32
	}
}

// writeCC resets the controller when EN is cleared (NVMe 1.4, 3.1.5).
func (f *Function) writeCC(value uint32) {
	r := f.block.registers
	wasUp := r.cc&nvme.CCEnable != 0 || r.csts&nvme.CSTSFatal != 0
	commit.Store32(&r.cc, value)
	crash.Point()
	if value&nvme.CCEnable == 0 && wasUp {
		commit.Store32(&r.resetting, 1)
	}
	f.reconcile()
}

// Reset is a function-level reset. Unlike clearing CC.EN, it clears the admin
// queue registers too (NVMe 1.4, Controller Level Reset). It keeps the mappings.
func (f *Function) Reset() {
	r := f.block.registers
	commit.Store32(&r.cc, 0)
	commit.Store32(&r.resetting, 1)
	crash.Point()
	r.aqa, r.asq, r.acq = 0, 0, 0
	clear(f.block.config[:])
	f.resume()
	f.followBusMaster()
}

func (f *Function) mustStop() bool {
	r := f.block.registers
	return r.resetting != 0 || r.cc&nvme.CCEnable == 0 || r.cc&nvme.CCShutdownMask != 0 || r.csts&nvme.CSTSFatal != 0
}

// reconcile does the next step of any enable, reset or shutdown that the registers ask for.
// It depends only on the saved registers, so a successor continues where this process stopped.
func (f *Function) reconcile() {
	if f.changing || f.ending {
		return
	}
	r := f.block.registers
	if r.cc&nvme.CCEnable == 0 && r.csts&nvme.CSTSReady != 0 {
		commit.Store32(&r.resetting, 1)
	}
	if r.running != 0 && f.mustStop() {
		f.dropQueues()
		return
	}
	if r.resetting != 0 {
		f.finishReset()
	}
	switch {
	case r.cc&nvme.CCShutdownMask != 0:
		f.shutDown()
	case r.cc&nvme.CCEnable != 0 && r.csts&(nvme.CSTSReady|nvme.CSTSFatal) == 0:
		f.enable()
	}
	f.statusChanged()
}

func (f *Function) statusChanged() {
	if f.host.StatusChanged != nil {
		f.host.StatusChanged()
	}
}

func (f *Function) dropQueues() {
	f.changing = true
	f.stopQueues(func() {
		f.changing = false
		f.forgetQueues()
		crash.Point()
		commit.Store32(&f.block.registers.running, 0)
		crash.Point()
		f.reconcile()
	})
}

func (f *Function) finishReset() {
	r := f.block.registers
	f.controller.Reset()
	f.endBootWait()
	if r.csts&(nvme.CSTSReady|nvme.CSTSFatal) != 0 {
		r.resets++
	}
	if f.failure == errHostFault.Error() { // Looking at the shadow doorbells could fault again.
		r.shadow.set(shadowPages{})
		r.formerShadow.set(shadowPages{})
	}
	f.flushing, f.failure = false, ""
	r.interruptMask = 0
	commit.Store32(&r.csts, 0)
	crash.Point()
	commit.Store32(&r.resetting, 0)
	crash.Point()
}

// enable sets CSTS.RDY once the admin queues work (NVMe 1.4, 7.6.1).
func (f *Function) enable() {
	r := f.block.registers
	if r.running == 0 {
		if f.waitsForBootVolume() {
			return
		}
		if err := f.createAdminQueues(); err != nil {
			f.markFailed(fmt.Errorf("cannot enable the controller: %w", err))
			return
		}
	}
	crash.Point()
	commit.Store32(&r.csts, nvme.CSTSReady)
}

func (f *Function) createAdminQueues() error {
	r := f.block.registers
	sq := queueRecord{size: r.aqa&0xffff + 1, address: r.asq}
	cq := queueRecord{size: r.aqa>>16 + 1, address: r.acq}
	switch {
	case r.cc&ccFixedFields != 0:
		return fmt.Errorf("CC %#x asks for a command set, page size or arbitration that CAP does not offer", r.cc)
	case min(sq.size, cq.size) < 2 || max(sq.size, cq.size) > maxAdminEntries:
		return fmt.Errorf("AQA %#x gives an admin queue a size outside 2 to %d", r.aqa, maxAdminEntries)
	case (sq.address|cq.address)%nvme.PageBytes != 0,
		!f.isMapped(sq.address, int(sq.size)*nvme.CommandBytes, false),
		!f.isMapped(cq.address, int(cq.size)*nvme.CompletionBytes, true):
		return errors.New("an admin queue is not in pages that the host shares")
	}
	f.block.retireShadow(sq.address)
	for id := range queueIDs {
		f.block.sqs[id].queueRecord, f.block.cqs[id].queueRecord = queueRecord{}, queueRecord{}
	}
	f.recordCQ(0, cq, 0, true)
	f.recordSQ(0, sq, 0)
	commit.Store32(&r.running, 1)

	admin := f.addCQ(0)
	admin.sqs = append(admin.sqs, f.addSQ(0))
	admin.serve(func() {})
	return nil
}

// shutDown flushes, once the queues are gone (NVMe 1.4, 7.6.2). It is the one step that may wait for the network.
func (f *Function) shutDown() {
	r := f.block.registers
	if f.flushing || r.csts&nvme.CSTSShutdownMask == nvme.CSTSShutdownComplete {
		return
	}
	f.flushing = true
	commit.Store32(&r.csts, r.csts&^nvme.CSTSShutdownMask|nvme.CSTSShutdownBusy)
	crash.Point()
	f.controller.Shutdown(func(status nvme.Status) {
		f.flushing = false
		switch {
		case r.csts&nvme.CSTSShutdownMask != nvme.CSTSShutdownBusy: // The host has enabled it meanwhile.
		case status != nvme.Success:
			f.markFailed(fmt.Errorf("cannot flush for a shutdown: %w", status.Err()))
		default:
			commit.Store32(&r.csts, r.csts&^nvme.CSTSShutdownMask|nvme.CSTSShutdownComplete)
		}
		f.statusChanged()
	})
}

// reportFailure stops the controller until it is reset. Any goroutine may call it.
func (f *Function) reportFailure(err error) {
	f.config.Home.Post(func() {
		// A queue reports before it confirms that it has stopped, so no report outlives a reset.
		if !f.closed && f.block.registers.running != 0 && f.block.registers.resetting == 0 {
			f.markFailed(err)
			f.reconcile()
		}
	})
}

// markFailed sets CSTS.CFS (NVMe 1.4, 3.1.6).
func (f *Function) markFailed(err error) {
	r := f.block.registers
	if r.csts&nvme.CSTSFatal == 0 {
		commit.Store32(&r.csts, r.csts|nvme.CSTSFatal)
		r.failures++
		f.failure = err.Error()
		f.log.Error("the controller has stopped until its host resets it", zap.Error(err))
	}
}
