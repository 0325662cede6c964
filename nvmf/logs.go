package nvmf

import (
	"cmp"
	"encoding/binary"
	"time"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/internal/commit"
	"github.com/npid-project/npid/internal/reservation"
	"github.com/npid-project/npid/nvme"
)

const (
	// noCommand stands for a queue, command or field that an error does not have.
	noCommand = 0xffff

	firmwareLogBytes = 512
	listLogBytes     = 4096
	spareThreshold   = 10
)

// getLogPage takes an offset of whole dwords within the log, and clears
// the log's event unless the host asks to retain it (NVMe 1.4, 5.14).
func (c *Controller) getLogPage(r *Request) nvme.Status {
	command := &r.Command
	page := uint8(command.CDW10)
	length := (uint64(command.CDW11&0xffff)<<16 | uint64(command.CDW10>>16) + 1) * 4
	offset := uint64(command.CDW13)<<32 | uint64(command.CDW12)
	if r.Replayed && page == nvme.LogChangedNamespaces {
		c.state.events.changed = everyNamespace // The predecessor may have emptied the list, and naming too many does no harm.
	}
	var of *namespace
	if (page == nvme.LogSMART || page == logLatency) && !namesController(command.NSID) && !c.subsystem.isDiscovery() {
		if of = c.subsystem.namespace(command.NSID); of == nil {
			return cmp.Or(c.checkFeatureNamespace(command.NSID), inactiveNamespace)
		}
	}
	log := c.logPage(page, of)
	switch {
	case log == nil:
		return nvme.InvalidLogPage | nvme.DoNotRetry
	case length > bdev.MaxTransferBytes || offset%4 != 0 || offset > uint64(len(log)):
		return invalidField
	}
	status := r.reply(log[offset:], int(length))
	if status == nvme.Success && page == reservation.Log {
		c.notifications.noteRead(command.CDW10&nvme.RetainAsyncEvent != 0)
	}
	if status == nvme.Success && command.CDW10&nvme.RetainAsyncEvent == 0 {
		c.state.events.acknowledge(page)
		if page == nvme.LogChangedNamespaces {
			c.state.events.changed = 0
		}
	}
	return status
}

// logPage returns a whole log, or nil if there is no such log (NVMe 1.4, 5.14.1).
func (c *Controller) logPage(page uint8, of *namespace) []byte {
	if c.subsystem.isDiscovery() {
		if page != nvme.LogDiscovery {
			return nil
		}
		return c.config.Fabrics.DiscoveryLog()
	}
	switch page {
	case nvme.LogError:
		return c.errorLog()
	case nvme.LogSMART:
		return nvme.Marshal(c.smartLog(of))
	case nvme.LogFirmwareSlot:
		log := make([]byte, firmwareLogBytes)
		log[0] = 1 // the active slot
		nvme.PutASCII(log[8:16], c.subsystem.config.Firmware)
		return log
	case nvme.LogChangedNamespaces:
		return c.changedNamespacesLog()
	case nvme.LogCommandEffects:
		return c.effectsLog()
	case reservation.Log:
		if c.offersReservations() || len(c.notifications.waiting) > 0 {
			return c.notifications.oldest()
		}
	case logLatency:
		if of != nil { // The controller as a whole has no such log.
			return of.latencyLog()
		}
	}
	return nil
}

// LogError records a command's failure in the error log, and returns the
// status to complete it with. A transport calls it, on any poller, for commands that it fails itself.
func (c *Controller) LogError(sqid uint16, command *nvme.Command, status nvme.Status) nvme.Status {
	if sqid == 0 && isProbe(command, status) {
		return status
	}
	entry := nvme.ErrorEntry{SQID: sqid, CID: command.CID, NSID: command.NSID}
	if kind, known := operationOf(command.Opcode); known && sqid != 0 && kind != OperationFlush && kind != OperationDeallocate {
		entry.LBA = command.LBA()
	}
	c.logEntry(entry, status|nvme.More)
	return status | nvme.More
}

// isProbe reports whether the host only asked for something optional. Drivers
// do so at every start, and monitors raise alarms when the error count grows.
func isProbe(command *nvme.Command, status nvme.Status) bool {
	switch command.Opcode {
	case nvme.AdminIdentify, nvme.AdminGetLogPage, nvme.AdminGetFeatures:
		return status.Code() == nvme.InvalidField || status.Code() == nvme.InvalidLogPage
	}
	return false
}

func (c *Controller) logEntry(entry nvme.ErrorEntry, status nvme.Status) {
	entry.StatusPhase, entry.ParameterLocation = uint16(status)<<1, noCommand
	c.errorMu.Lock()
	defer c.errorMu.Unlock()
	state := c.state
	entry.Count = state.errorCount + 1
	state.errors[entry.Count%errorLogEntries] = entry
	commit.Store64(&state.errorCount, entry.Count)
	if code := status.Code(); code == nvme.WriteFault || code == nvme.UnrecoveredReadError {
		state.mediaErrors++
	}
}

// errorLog has the newest entry first.
func (c *Controller) errorLog() []byte {
	var entries [errorLogEntries]nvme.ErrorEntry
	c.errorMu.Lock()
	for age := range min(c.state.errorCount, errorLogEntries) {
		entries[age] = c.state.errors[(c.state.errorCount-age)%errorLogEntries]
	}
	c.errorMu.Unlock()
	return nvme.Marshal(&entries)
}

// health returns the devices' critical warnings and highest temperature, which is zero if none has one.
func (c *Controller) health(namespaces []*namespace) (warnings uint8, kelvin uint16) {
	for _, ns := range namespaces {
		info := ns.disk.Refresh()
		warnings |= info.CriticalWarning
		kelvin = max(kelvin, info.TemperatureKelvin)
	}
	over, under := c.state.features.thresholds[0], c.state.features.thresholds[1]
	if kelvin != 0 && (uint32(kelvin) >= over || uint32(kelvin) <= under) {
		warnings |= warningTemperature
	}
	return warnings, kelvin
}

// smartLog counts data in thousands of 512-byte units, rounded up (NVMe 1.4, 5.14.1.2).
// If of is not nil, the health and the counts of data and commands are that namespace's.
func (c *Controller) smartLog(of *namespace) *nvme.SMARTLog {
	state, namespaces := c.state, c.subsystem.active()
	var counters []*queueCounters
	if of != nil {
		namespaces, counters = []*namespace{of}, of.allCounters()
	} else {
		for i := range state.queues {
			counters = append(counters, &state.queues[i])
		}
	}
	log := &nvme.SMARTLog{AvailableSpare: 100, SpareThreshold: spareThreshold}
	log.CriticalWarning, log.TemperatureKelvin = c.health(namespaces)
	if log.CriticalWarning&warningSpare != 0 {
		log.AvailableSpare = 0
	}
	var sectorsRead, sectorsWritten uint64
	for _, q := range counters {
		log.HostReads.Low += q.reads.Load()
		log.HostWrites.Low += q.writes.Load()
		sectorsRead += q.sectorsRead.Load()
		sectorsWritten += q.sectorsWritten.Load()
	}
	log.DataUnitsRead.Low = (sectorsRead + 999) / 1000
	log.DataUnitsWritten.Low = (sectorsWritten + 999) / 1000
	log.BusyMinutes.Low = state.busyMilliseconds.Load() / uint64(time.Minute.Milliseconds())
	log.PowerCycles.Low = state.resets + 1
	log.PowerOnHours.Low = uint64(max(time.Since(time.Unix(state.createdUnix, 0))/time.Hour, 0))
	log.UnsafeShutdowns.Low = state.unsafeShutdowns
	c.errorMu.Lock()
	defer c.errorMu.Unlock()
	log.MediaErrors.Low, log.ErrorLogEntries.Low = state.mediaErrors, state.errorCount
	return log
}

// changedNamespacesLog lists NSIDs in increasing order (NVMe 1.4, 5.14.1.4).
func (c *Controller) changedNamespacesLog() []byte {
	log := make([]byte, 0, listLogBytes)
	for i := range uint32(MaxNamespaces) {
		if c.state.events.changed>>i&1 != 0 {
			log = binary.LittleEndian.AppendUint32(log, i+1)
		}
	}
	return log[:listLogBytes]
}

// effectsLog has a dword for each admin opcode, and then for each I/O opcode (NVMe 1.4, 5.14.1.5).
func (c *Controller) effectsLog() []byte {
	const supported, changesBlocks, firstIO = 1 << 0, 1 << 1, 256
	admin := []uint8{
		nvme.AdminGetLogPage, nvme.AdminIdentify, nvme.AdminAbort,
		nvme.AdminSetFeatures, nvme.AdminGetFeatures, nvme.AdminAsyncEvent,
	}
	if c.config.Fabrics != nil {
		admin = append(admin, nvme.AdminKeepAlive)
	} else {
		admin = append(admin, nvme.AdminDeleteSQ, nvme.AdminCreateSQ, nvme.AdminDeleteCQ, nvme.AdminCreateCQ)
	}
	if c.config.ShadowDoorbells {
		admin = append(admin, nvme.AdminDoorbellBufferConfig)
	}
	var log [listLogBytes / 4]uint32
	for _, opcode := range admin {
		log[opcode] = supported
	}
	for _, opcode := range append([]uint8{nvme.OpFlush, nvme.OpRead, nvme.OpCompare}, offloadOpcodes...) {
		log[firstIO+int(opcode)] = supported
	}
	for _, opcode := range []uint8{nvme.OpWrite, nvme.OpWriteZeroes, nvme.OpDatasetManagement, nvme.OpCopy} {
		log[firstIO+int(opcode)] = supported | changesBlocks
	}
	if c.offersReservations() {
		for _, opcode := range reservationOpcodes {
			log[firstIO+int(opcode)] = supported
		}
	}
	return nvme.Marshal(&log)
}
