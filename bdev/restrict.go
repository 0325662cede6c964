package bdev

import (
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

// Restrictions are what Restrict takes away.
type Restrictions struct {
	ReadOnly bool
	// NoDeallocate keeps the device from learning which blocks are unused.
	NoDeallocate bool
}

// Restrict returns a device that does less than below. With no restrictions it is below itself.
func Restrict(below Device, restrictions Restrictions) Device {
	if restrictions == (Restrictions{}) {
		return below
	}
	return &restricted{below, restrictions}
}

type restricted struct {
	Device
	restrictions Restrictions
}

func (r Restrictions) apply(info Info) Info {
	info.ReadOnly = info.ReadOnly || r.ReadOnly
	info.Deallocate = info.Deallocate && !r.NoDeallocate
	return info
}

func (d *restricted) Info() Info { return d.restrictions.apply(d.Device.Info()) }

func (d *restricted) Open(p *poller.Poller) Channel {
	return &restrictedChannel{d.Device.Open(p), d.restrictions}
}

type restrictedChannel struct {
	Channel
	restrictions Restrictions
}

func (c *restrictedChannel) Submit(r *Request) {
	switch {
	case c.restrictions.ReadOnly && r.Op.Modifies():
		r.Done(nvme.NamespaceWriteProtected | nvme.DoNotRetry)
	case c.restrictions.NoDeallocate && r.Op == OpDeallocate:
		r.Done(nvme.Success) // Deallocation is only advice.
	default:
		c.Channel.Submit(r)
	}
}
