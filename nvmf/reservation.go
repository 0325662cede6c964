package nvmf

import (
	"encoding/binary"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/internal/reservation"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

const (
	// hostIDInconsistent is the status Host Identifier Inconsistent Format (NVMe 1.4, 4.6.1).
	hostIDInconsistent = nvme.Status(0x18) | nvme.DoNotRetry
	abortCheckInterval = time.Millisecond
)

var reservationOpcodes = []uint8{
	nvme.OpReservationRegister, nvme.OpReservationReport, nvme.OpReservationAcquire, nvme.OpReservationRelease,
}

// reservations is a namespace's reservation state. It is kept in memory.
type reservations struct {
	current atomic.Pointer[reservationVersion]

	mu      sync.Mutex            // only reservation commands take it
	earlier []*reservationVersion // those that may still have commands
}

// reservationVersion is the state between two changes, and counts the unfinished commands that it admitted.
type reservationVersion struct {
	reservation.State
	commands atomic.Int64
}

func (v *reservationVersion) busy() bool { return v.commands.Load() != 0 }

func newReservations() *reservations {
	rs := new(reservations)
	rs.current.Store(new(reservationVersion))
	return rs
}

// hasReservations is false on PCIe, where a host has no identifier.
func (c *Controller) hasReservations() bool {
	return c.subsystem.config.Reservations && c.config.Fabrics != nil
}

// admit checks r against the reservation. A command that passes is counted until the disk has finished it.
func (rs *reservations) admit(r *Request) nvme.Status {
	c := r.queue.controller
	for c.hasReservations() {
		version := rs.current.Load()
		if !version.Allows(c.config.Fabrics.HostID, r.io.Op == OperationRead || r.io.Op == OperationCompare) {
			return nvme.ReservationConflict | nvme.DoNotRetry
		}
		if !r.io.Op.Modifies() {
			break
		}
		if version.commands.Add(1); rs.current.Load() == version {
			r.admittedBy = version
			break
		}
		version.commands.Add(-1) // A preempt may have missed it.
	}
	return nvme.Success
}

func (r *Request) reserve() {
	ns := r.queue.controller.subsystem.namespace(r.Command.NSID)
	switch {
	case !validNSID(r.Command.NSID):
		r.finish(invalidNamespace)
	case ns == nil:
		r.finish(inactiveNamespace)
	case ns.proxy != nil && r.Command.Flags&nvme.FlagsFuseMask != 0:
		r.finish(invalidField)
	case ns.proxy != nil:
		ns.proxy.start(r)
	case !r.queue.controller.hasReservations():
		r.finish(invalidOpcode)
	case r.Command.Opcode != nvme.OpReservationReport:
		ns.reservations.change(r, ns)
	case r.Command.CDW11&reservation.Extended == 0:
		r.finish(hostIDInconsistent)
	case r.Command.CDW10 >= bdev.MaxTransferBytes/4:
		r.finish(invalidField)
	default:
		r.finish(r.reply(ns.reservations.current.Load().Report(), r.reportBytes()))
	}
}

// readKeys returns the data of a Register, Acquire or Release.
func (r *Request) readKeys() ([]byte, nvme.Status) {
	data := make([]byte, 16)
	if r.Command.Opcode == nvme.OpReservationRelease {
		data = data[:8]
	}
	status := r.mapData(len(data), false)
	if status == nvme.Success {
		status = bdev.StatusOf(r.Region.Read(data, 0))
	}
	return data, status
}

func (rs *reservations) change(r *Request, ns *namespace) {
	var data [16]byte
	keys, status := r.readKeys()
	copy(data[:], keys)
	var earlier []*reservationVersion
	if status == nvme.Success {
		earlier, status = rs.execute(r, ns, nvme.ReservationKeys{Current: binary.LittleEndian.Uint64(data[:]), Other: binary.LittleEndian.Uint64(data[8:])})
	}
	if len(earlier) == 0 || r.Command.Opcode != nvme.OpReservationAcquire || r.Command.CDW10&reservation.ActionMask != reservation.PreemptAndAbort {
		r.finish(status)
		return
	}
	// A disk cannot take a write back, so to abort is to wait.
	var timer *poller.Timer
	timer = r.queue.group.poller.NewTimer(func() {
		switch {
		case r.cancelled:
			r.finish(nvme.AbortRequested)
		case slices.ContainsFunc(earlier, (*reservationVersion).busy):
			timer.Reset(abortCheckInterval)
		default:
			r.finish(nvme.Success)
		}
	})
	timer.Reset(abortCheckInterval)
}

// execute returns the earlier versions that still have commands, if it succeeds.
func (rs *reservations) execute(r *Request, ns *namespace, keys nvme.ReservationKeys) ([]*reservationVersion, nvme.Status) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	before, issuer := rs.current.Load(), r.queue.controller.config.Fabrics.HostID
	next, status := before.Execute(issuer, &r.Command, keys)
	if status != nvme.Success {
		return nil, status
	}
	rs.earlier = append(rs.earlier, rs.current.Swap(&reservationVersion{State: next}))
	rs.earlier = slices.DeleteFunc(rs.earlier, func(v *reservationVersion) bool { return !v.busy() })
	for _, c := range r.queue.controller.subsystem.allControllers() {
		if c.hasReservations() && c.config.Fabrics.HostID != issuer {
			if kind := before.NotificationFor(c.config.Fabrics.HostID, &r.Command, next); kind != 0 {
				c.postNotification(ns, kind)
			}
		}
	}
	return slices.Clone(rs.earlier), status
}
