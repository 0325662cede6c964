package nvmf

import (
	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
)

// notAborted is the result of an Abort that leaves its victim alone (NVMe 1.4, 5.1).
const notAborted = 1

// zeroes is only ever read.
var zeroes [bdev.MaxTransferBytes]byte

// Admin starts an admin command (NVMe 1.4, 5). An Abort that comes here aborts nothing.
func (c *Controller) Admin(r *Request) {
	r.begin(&c.admin)
	c.state.used, c.state.running = 1, 1
	switch opcode := r.Command.Opcode; {
	case r.Command.Flags&nvme.FlagsFuseMask != 0:
		r.finish(invalidField)
	case opcode == nvme.AdminIdentify:
		r.finish(c.identify(r))
	case opcode == nvme.AdminGetLogPage:
		r.finish(c.getLogPage(r))
		c.deliverEvents()
	case (opcode == nvme.AdminGetFeatures || opcode == nvme.AdminSetFeatures) && c.isReservationFeature(&r.Command):
		r.finish(c.reservationFeature(r))
	case opcode == nvme.AdminGetFeatures:
		r.finish(c.getFeature(r))
	case opcode == nvme.AdminSetFeatures:
		c.setFeature(r)
	case opcode == nvme.AdminAsyncEvent:
		c.park(r)
	case opcode == nvme.AdminAbort:
		r.Result = notAborted
		r.finish(nvme.Success)
	case opcode == nvme.AdminKeepAlive && c.config.Fabrics != nil: // (NVMe 1.4, 7.12)
		c.setKeepAlive(c.timeout)
		r.finish(nvme.Success)
	default:
		r.finish(invalidOpcode)
	}
}

// reply sends the host length bytes: data, cut short or followed by zeroes.
func (r *Request) reply(data []byte, length int) nvme.Status {
	if status := r.mapData(length, true); status != nvme.Success {
		return status
	}
	return r.fill(data, length)
}

// fill is reply for a command whose data is mapped already.
func (r *Request) fill(data []byte, length int) nvme.Status {
	data = data[:min(len(data), length)]
	err := r.Region.Write(data, 0)
	if err == nil {
		err = r.Region.Write(zeroes[:length-len(data)], len(data))
	}
	return bdev.StatusOf(err)
}
