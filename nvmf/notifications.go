package nvmf

import (
	"encoding/binary"

	"github.com/npid-project/npid/internal/reservation"
	"github.com/npid-project/npid/nvme"
)

// The features of reservations (NVMe 1.4, 5.21.1).
const (
	featureHostID           = 0x81
	featureNotificationMask = 0x82

	extendedHostID = 1 << 0
	maskableTypes  = 1<<reservation.RegistrationPreempted | 1<<reservation.ReservationReleased | 1<<reservation.ReservationPreempted
)

// notifications is a controller's Reservation Notification log. A successor process starts with an empty one.
type notifications struct {
	waiting   []reservation.Notification
	count     uint64
	announced bool // an event was sent, and the host has not read the log since
	masks     [MaxNamespaces]uint8
}

// postNotification adds to the log. Any goroutine may call it.
func (c *Controller) postNotification(ns *namespace, kind uint8) {
	c.home.Post(func() {
		n := &c.notifications
		if c.closed || c.subsystem.namespace(ns.nsid) != ns || n.masks[ns.nsid-1]>>kind&1 != 0 {
			return
		}
		if n.count++; len(n.waiting) < reservation.MaxNotifications { // A gap in the counts shows the host a loss.
			n.waiting = append(n.waiting, reservation.Notification{Count: n.count, Type: kind, NSID: ns.nsid})
		}
		c.deliverEvents()
	})
}

func (c *Controller) announceNotification() {
	if n := &c.notifications; len(n.waiting) > 0 && !n.announced && len(c.parked) > 0 {
		r := c.parked[0]
		c.unpark(r)
		r.Result, n.announced = uint64(reservation.Event), true
		r.finish(nvme.Success)
	}
}

// oldest is the log page.
func (n *notifications) oldest() []byte {
	var entry reservation.Notification
	if len(n.waiting) > 0 {
		entry = n.waiting[0]
		entry.More = uint8(len(n.waiting) - 1)
	}
	return nvme.Marshal(&entry)
}

func (n *notifications) noteRead(retainEvent bool) {
	n.waiting, n.announced = n.waiting[min(1, len(n.waiting)):], n.announced && retainEvent
}

func (c *Controller) isReservationFeature(command *nvme.Command) bool {
	id := uint8(command.CDW10)
	return (id == featureHostID || id == featureNotificationMask) && c.offersReservations()
}

// reservationFeature runs a Get Features or Set Features. No host can choose the identifier that a target sees.
func (c *Controller) reservationFeature(r *Request) nvme.Status {
	command := &r.Command
	sets, selection := command.Opcode == nvme.AdminSetFeatures, command.CDW10>>8&7
	switch {
	case sets && command.CDW10&saveFeature != 0:
		return nvme.FeatureNotSaveable | nvme.DoNotRetry
	case !sets && selection > selectCapabilities:
		return invalidField
	case uint8(command.CDW10) == featureNotificationMask:
		return c.notificationMask(r, sets, selection)
	case sets:
		return nvme.CommandSequenceError | nvme.DoNotRetry
	case selection == selectCapabilities:
		return nvme.Success
	}
	var id [16]byte
	if p := c.subsystem.anyProxy(); p != nil {
		id = p.HostID()
	} else if c.config.Fabrics != nil {
		id = c.config.Fabrics.HostID
	}
	if command.CDW11&extendedHostID != 0 {
		return r.reply(id[:], len(id))
	}
	return r.reply(binary.LittleEndian.AppendUint64(nil, shortHostID(id)), 8)
}

func (c *Controller) notificationMask(r *Request, sets bool, selection uint32) nvme.Status {
	masks, nsid := c.notifications.masks[:], r.Command.NSID
	if status := c.checkFeatureNamespace(nsid); status != nvme.Success {
		return status
	}
	if validNSID(nsid) {
		masks = masks[nsid-1 : nsid]
	} else if !sets || nsid != nvme.AllNamespaces {
		return invalidField
	}
	switch {
	case sets:
		for i := range masks {
			masks[i] = uint8(r.Command.CDW11 & maskableTypes)
		}
	case selection == selectCurrent:
		r.Result = uint64(masks[0])
	case selection == selectCapabilities:
		r.Result = capabilityChangeable | capabilityPerNamespace
	}
	return nvme.Success
}
