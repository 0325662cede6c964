package nvmf

import (
	"slices"

	"github.com/npid-project/npid/internal/commit"
	"github.com/npid-project/npid/nvme"
)

// maxParked is how many Asynchronous Event Requests may wait (NVMe 1.4, 5.2). Windows posts four.
const maxParked = 8

// eventInvalidDoorbell is of the error type.
const eventInvalidDoorbell = nvme.AsyncEvent(nvme.LogError) << 16

// Events of the health type (NVMe 1.4, 5.2).
const (
	eventReliability = nvme.AsyncEvent(nvme.LogSMART)<<16 | 0x00<<8 | 1
	eventTemperature = nvme.AsyncEvent(nvme.LogSMART)<<16 | 0x01<<8 | 1
	eventSpare       = nvme.AsyncEvent(nvme.LogSMART)<<16 | 0x02<<8 | 1
)

// Bits of the critical warning (NVMe 1.4, 5.14.1.2).
const (
	warningSpare       = 1 << 0
	warningTemperature = 1 << 1
)

// eventLogs are the logs that have events. Each has one place in events.
var eventLogs = [...]uint8{nvme.LogError, nvme.LogSMART, nvme.LogChangedNamespaces, nvme.LogDiscovery}

// events is what the host has yet to hear. It is part of ControllerState.
type events struct {
	pending  [len(eventLogs)]nvme.AsyncEvent
	masked   [len(eventLogs)]uint8 // reported, and the host has not read the log since
	warnings uint8                 // the enabled critical warnings when last looked at
	_        [3]uint8
	changed  namespaceSet // the Changed Namespace List
	seen     [MaxNamespaces]namespaceView
}

// namespaceView is what a host can know of a namespace. It is zero for an inactive one.
type namespaceView struct {
	id       [16]byte
	blocks   uint64
	readOnly uint64
}

func (e *events) clear() {
	clear(e.pending[:])
	clear(e.masked[:])
	e.warnings, e.changed = 0, 0
}

// acknowledge clears and unmasks the events of a log that the host has read (NVMe 1.4, 5.2).
func (e *events) acknowledge(page uint8) {
	if at := slices.Index(eventLogs[:], page); at >= 0 {
		e.pending[at], e.masked[at] = 0, 0
	}
}

// notices are the optional events that the controller can send (NVMe 1.4, 5.21.1.11).
func (c *Controller) notices() uint32 {
	if c.subsystem.isDiscovery() {
		return nvme.NoticeDiscoveryChanged
	}
	return nvme.NoticeNamespaceChanged
}

func (c *Controller) park(r *Request) {
	if len(c.parked) == maxParked {
		r.finish(nvme.AsyncEventLimitExceeded | nvme.DoNotRetry)
		return
	}
	if r.Replayed { // The predecessor may have masked an event that it never got to send.
		clear(c.state.events.masked[:])
	}
	r.phase = phaseEvent
	c.parked = append(c.parked, r)
	c.deliverEvents()
}

func (c *Controller) unpark(r *Request) {
	c.parked = slices.DeleteFunc(c.parked, func(parked *Request) bool { return parked == r })
}

func (c *Controller) raise(event nvme.AsyncEvent) {
	pending := &c.state.events.pending[slices.Index(eventLogs[:], event.LogPage())]
	commit.Store32((*uint32)(pending), uint32(event))
	c.deliverEvents()
}

func (c *Controller) deliverEvents() {
	e := &c.state.events
	for at := range e.pending {
		if len(c.parked) == 0 {
			return
		}
		if e.pending[at] != 0 && e.masked[at] == 0 {
			r := c.parked[0]
			c.unpark(r)
			r.Result = uint64(e.pending[at])
			e.masked[at] = 1
			r.finish(nvme.Success)
		}
	}
	c.announceNotification()
}

// ReportInvalidDoorbell logs a write to the doorbell of a queue that does not exist, and sends its event.
func (c *Controller) ReportInvalidDoorbell() {
	c.logEntry(nvme.ErrorEntry{SQID: noCommand, CID: noCommand}, nvme.InvalidField)
	c.raise(eventInvalidDoorbell)
}

// DiscoveryChanged tells the host of a discovery controller to read the log again.
func (c *Controller) DiscoveryChanged() {
	if c.state.features.eventConfig&nvme.NoticeDiscoveryChanged != 0 {
		c.raise(nvme.EventDiscoveryChanged)
	}
}

// noticeChanges compares the namespaces with what the host last heard, and raises the events that are due.
func (c *Controller) noticeChanges(changed namespaceSet) {
	if c.closed {
		return
	}
	e := &c.state.events
	var views [MaxNamespaces]namespaceView
	for i := range views {
		if views[i] = c.subsystem.namespaces[i].Load().view(); views[i] != e.seen[i] {
			changed |= 1 << i
		}
	}
	commit.Store64(&e.changed, e.changed|changed)
	enabled := c.state.features.eventConfig
	if changed != 0 && enabled&nvme.NoticeNamespaceChanged != 0 {
		c.raise(nvme.EventNamespaceChanged)
	}

	warnings, _ := c.health(c.subsystem.active())
	warnings &= uint8(enabled)
	switch risen := warnings &^ e.warnings; {
	case risen&warningTemperature != 0:
		c.raise(eventTemperature)
	case risen&warningSpare != 0:
		c.raise(eventSpare)
	case risen != 0:
		c.raise(eventReliability)
	}
	e.seen, e.warnings = views, warnings // last, so that a crash repeats an event and does not lose it
}

func (ns *namespace) view() (view namespaceView) {
	if ns == nil {
		return view
	}
	info := ns.disk.Info()
	view.id, view.blocks = ns.id, info.Blocks
	if info.ReadOnly {
		view.readOnly = 1
	}
	return view
}
