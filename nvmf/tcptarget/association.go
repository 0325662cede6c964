package tcptarget

import (
	"maps"
	"slices"

	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvmf"
)

const (
	readyTimeout = 30 // CAP.TO, in 500 ms (NVMe 1.4, 3.1.1)
	capabilities = queueEntries - 1 | nvme.CAPContiguous | readyTimeout<<nvme.CAPTimeoutShift | nvme.CAPCommandSetNVM

	invalidProperty = nvme.InvalidField | nvme.DoNotRetry
)

// association is a controller and its connections. It lasts as long as its admin connection (NVMe 2.1, 3.3.2).
type association struct {
	export     *export
	id         uint16
	hostNQN    string
	hostID     [16]byte
	admin      *connection
	controller *nvmf.Controller

	// The admin connection's poller owns these.
	configuration uint32 // CC
	status        uint32 // CSTS, except for RDY

	// Server.mu guards these.
	enabled bool
	queues  map[uint16]*connection // each until its last command has ended
}

// getProperty reads a register (NVMe 2.1, 6.5). CDW10 is 0 for four bytes and 1 for eight, and CDW11 is the offset.
func (a *association) getProperty(m *command) nvme.Status {
	size, offset := m.Command.CDW10&7, m.Command.CDW11
	switch {
	case offset == nvme.RegCAP && size == 1:
		m.Result = capabilities
	case size != 0:
		return invalidProperty
	case offset == nvme.RegVS:
		m.Result = uint64(nvme.Version14)
	case offset == nvme.RegCC:
		m.Result = uint64(a.configuration)
	case offset == nvme.RegCSTS:
		m.Result = uint64(a.status | a.readiness())
	default:
		return invalidProperty
	}
	return nvme.Success
}

// readiness stays set after a reset until no I/O command is left (NVMe 1.4, 3.1.6).
func (a *association) readiness() uint32 {
	s := a.admin.server
	s.mu.Lock()
	defer s.mu.Unlock()
	if a.enabled || len(a.queues) > 0 {
		return nvme.CSTSReady
	}
	return 0
}

// setProperty writes CC, the only register that a host may (NVMe 2.1, 6.6; NVMe 1.4, 3.1.5).
func (a *association) setProperty(command *nvme.Command) nvme.Status {
	value := command.CDW12
	const unsupported = nvme.CCCommandSetMask | nvme.CCPageSizeMask | nvme.CCArbitrationMask
	if command.CDW10&7 != 0 || command.CDW11 != nvme.RegCC || value&nvme.CCEnable != 0 && value&unsupported != 0 {
		return invalidProperty
	}
	earlier := a.configuration
	a.configuration = value
	if (value^earlier)&nvme.CCEnable != 0 {
		a.status = 0
		if value&nvme.CCEnable != 0 {
			a.setEnabled(true)
		} else {
			a.reset()
		}
	}
	if value&nvme.CCShutdownMask != 0 && earlier&nvme.CCShutdownMask == 0 {
		a.status = nvme.CSTSShutdownBusy
		a.controller.Shutdown(a.shutDown)
	}
	return nvme.Success
}

func (a *association) shutDown(status nvme.Status) {
	a.status = nvme.CSTSShutdownComplete
	if status != nvme.Success {
		a.status |= nvme.CSTSFatal
	}
}

func (a *association) reset() {
	a.setEnabled(false)
	for _, m := range a.admin.commands {
		if m.stage == stageExecuting && m.Command.Opcode != nvme.OpFabrics {
			m.dropped = true
			m.Cancel()
		}
	}
	a.controller.Reset()
}

// setEnabled ends the I/O queues of a controller that it disables.
func (a *association) setEnabled(enabled bool) {
	s := a.admin.server
	s.mu.Lock()
	a.enabled = enabled
	queues := slices.Collect(maps.Values(a.queues))
	s.mu.Unlock()
	if !enabled {
		for _, c := range queues {
			c.poller.Post(func() { c.close(errControllerGone) })
		}
	}
}

// end follows the admin connection's last command.
func (a *association) end() {
	a.setEnabled(false)
	a.controller.Close()
	s := a.admin.server
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(a.export.associations, a.id)
}
