package nvmf

import (
	"context"
	"encoding/binary"
	"sync/atomic"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/internal/reservation"
	"github.com/npid-project/npid/nvme"
)

const (
	// maxProxied bounds the goroutines and buffers that one namespace's reservation commands hold.
	maxProxied = 32
	// shortEntryBytes is the size of a report's header, and of each registrant, with 64-bit host identifiers.
	shortEntryBytes = 24
)

// proxy passes a shared namespace's reservation commands to the target that keeps its reservation.
type proxy struct {
	bdev.Reservations
	ctx      context.Context // ends when the namespace is removed
	stop     context.CancelFunc
	commands atomic.Int32
}

func (s *Subsystem) newProxy(ns *namespace, target bdev.Reservations) *proxy {
	p := &proxy{Reservations: target}
	p.ctx, p.stop = context.WithCancel(context.Background())
	target.Notify(func(kind uint8) {
		for _, c := range s.allControllers() {
			c.postNotification(ns, kind)
		}
	})
	return p
}

// anyProxy is nil unless some namespace is shared.
func (s *Subsystem) anyProxy() *proxy {
	for i := range s.namespaces {
		if ns := s.namespaces[i].Load(); ns != nil && ns.proxy != nil {
			return ns.proxy
		}
	}
	return nil
}

// offersReservations reports whether some namespace may take reservation commands.
func (c *Controller) offersReservations() bool {
	return c.hasReservations() || c.subsystem.anyProxy() != nil
}

func (p *proxy) start(r *Request) {
	command := nvme.Command{Opcode: r.Command.Opcode, CDW10: r.Command.CDW10}
	var data []byte
	var status nvme.Status
	switch {
	case p.commands.Load() >= maxProxied && !r.Replayed: // The host would retry a replayed one.
		status = nvme.NamespaceNotReady
	case command.Opcode != nvme.OpReservationReport:
		data, status = r.readKeys()
	case command.CDW10 >= bdev.MaxTransferBytes/4:
		status = invalidField
	default: // Targets on a fabric give only the extended report, whose entries are longer.
		status, command.CDW11 = r.mapData(r.reportBytes(), true), reservation.Extended
		data = make([]byte, min((r.reportBytes()/shortEntryBytes+2)*reservation.EntryBytes, bdev.MaxTransferBytes))
	}
	if status != nvme.Success {
		r.finish(status)
		return
	}
	ctx, cancel := context.WithCancel(p.ctx)
	home, replayed, abandoned := r.queue.group.poller, r.Replayed, false
	r.abandon = func() {
		abandoned = true
		cancel()
	}
	p.commands.Add(1)
	go func() {
		defer cancel()
		status := p.Execute(ctx, command, data, replayed)
		p.commands.Add(-1)
		home.Post(func() {
			if !abandoned { // Otherwise r may be another command by now.
				r.abandon = nil
				r.finish(p.conclude(r, status, data))
			}
		})
	}()
}

func (r *Request) reportBytes() int { return int(r.Command.CDW10+1) * 4 }

func (p *proxy) conclude(r *Request, status nvme.Status, data []byte) nvme.Status {
	switch {
	case status != nvme.Success && p.ctx.Err() != nil:
		return inactiveNamespace
	case status != nvme.Success || r.Command.Opcode != nvme.OpReservationReport:
		return status
	}
	state, err := reservation.ParseReport(data)
	if err != nil {
		return nvme.InternalError
	}
	for i := range state.Registrants { // The target's controller ids mean nothing to the host.
		entry := &state.Registrants[i]
		if entry.CNTLID = nvme.AnyController; entry.HostID == p.HostID() {
			entry.CNTLID = r.queue.controller.config.ID
		}
	}
	if r.Command.CDW11&reservation.Extended != 0 {
		return r.fill(append(data[:reservation.EntryBytes], nvme.Marshal(state.Registrants)...), r.reportBytes())
	}
	report := data[:shortEntryBytes]
	for _, entry := range state.Registrants {
		report = append(report, nvme.Marshal(&shortRegistrant{CNTLID: entry.CNTLID, Holds: entry.Holds, HostID: shortHostID(entry.HostID), Key: entry.Key})...)
	}
	return r.fill(report, r.reportBytes())
}

// shortRegistrant is a Registered Controller data structure (NVMe 1.4, Reservation Report command).
type shortRegistrant struct {
	CNTLID      uint16
	Holds       uint8
	_           [5]byte
	HostID, Key uint64
}

func shortHostID(id [16]byte) uint64 {
	return binary.LittleEndian.Uint64(id[:]) ^ binary.LittleEndian.Uint64(id[8:])
}
