package nvmf

import (
	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
)

// spareOffloads is how many a group keeps for its next commands.
const spareOffloads = 64

// offloadOpcodes are the I/O commands that run on the card.
var offloadOpcodes = []uint8{nvme.OpCopy, nvme.OpVerify, nvme.OpCRC32C, nvme.OpLoadSHA256, nvme.OpSHA256, nvme.OpBlockMap}

// offload is what a request needs only while it is such a command.
type offload struct {
	bdev.Offload
	request  *Request
	diskDone func(nvme.Status) // the request's own, which done stands in for

	// These are bound once.
	done    func(nvme.Status)
	compute func(before uint32, data []byte) nvme.Status

	computation
	scratch [128]byte
}

// startOffload runs a command with one of offloadOpcodes.
func (r *Request) startOffload() {
	command := &r.Command
	switch {
	case command.Flags&nvme.FlagsFuseMask != 0:
		r.finish(invalidField)
		return
	case !validNSID(command.NSID):
		r.finish(invalidNamespace)
		return
	}
	ch := r.queue.group.channel(command.NSID)
	if ch.disk == nil {
		r.finish(inactiveNamespace)
		return
	}
	if command.Opcode == nvme.OpLoadSHA256 {
		r.finish(r.loadSHA256(ch.namespace))
		return
	}

	// Reservations and the SMART log take a Copy for a write, and the others for reads.
	o, io := r.queue.group.newOffload(r), &r.io
	r.channel, r.bytes, io.Op, io.LBA, io.FUA = ch, 0, OperationRead, command.LBA(), false
	var status nvme.Status
	if command.Opcode == nvme.OpCopy {
		status = o.prepareCopy()
	} else {
		status = o.prepareComputation()
	}
	if rs := ch.namespace.reservations; rs != nil && status == nvme.Success {
		status = rs.admit(r)
	}
	ch.disk.SubmitOffload(io, &o.Offload, status)
}

func (g *group) newOffload(r *Request) *offload {
	var o *offload
	if last := len(g.offloads) - 1; last >= 0 {
		o, g.offloads = g.offloads[last], g.offloads[:last]
	} else {
		o = new(offload)
		o.done, o.compute = o.finish, o.consume
	}
	o.request, o.diskDone, r.io.Done = r, r.io.Done, o.done
	return o
}

func (o *offload) finish(status nvme.Status) {
	r := o.request
	r.io.Done = o.diskDone
	if status != nvme.Success {
		r.Result = 0
	}
	clear(o.Sources) // They would keep detached disks in memory.
	o.request, o.diskDone, o.Sources, o.Consume = nil, nil, o.Sources[:0], nil
	if g := r.queue.group; len(g.offloads) < spareOffloads {
		g.offloads = append(g.offloads, o)
	}
	r.diskDone(status)
}
