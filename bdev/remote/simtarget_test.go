package remote

import (
	"errors"
	"slices"
	"time"

	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/tcp/pdu"
)

// simCommand is an I/O command at the simulated target.
type simCommand struct {
	nvme.Command
	conn *simConn
	data []byte

	partner  *simCommand // in a fused pair
	complete bool        // it has all its data

	// What will become of it.
	delay              time.Duration // before it runs, unless its controller is dead by then
	status             nvme.Status   // other than success: it fails without running
	outlivesController bool          // it runs even then
	corrupt            bool          // its data is damaged on the way
	mute               bool          // it runs, but its connection dies before the answer
}

// receive handles one PDU, and reports whether there was one.
func (c *simConn) receive() bool {
	c.mu.Lock()
	wire := c.toTarget
	frame, err := c.rx.Parse(wire)
	if errors.Is(err, pdu.ErrShort) || err == nil && len(wire) < frame.Bytes {
		c.mu.Unlock()
		return false
	}
	c.toTarget = wire[frame.Bytes:]
	c.mu.Unlock()
	if err != nil {
		c.world.t.Fatalf("the host sent a bad PDU: %v", err)
	}
	if frame.HasDataDigest() && frame.DataDigest(wire) != pdu.Digest(frame.Data(wire)) {
		c.world.t.Fatal("the host sent a bad data digest")
	}
	switch frame.Type {
	case pdu.TypeICReq:
		request, _ := pdu.ParseICReq(wire)
		response := pdu.ICResp{HeaderDigest: request.HeaderDigest, DataDigest: request.DataDigest, MaxH2CData: 4096}
		if c.port.bare {
			response.HeaderDigest, response.DataDigest = false, false
		}
		answer := make([]byte, pdu.ICBytes)
		response.Put(answer)
		c.rx, c.tx = pdu.Framings(request, response)
		c.send(answer)
	case pdu.TypeCommand:
		command := &simCommand{conn: c, data: slices.Clone(frame.Data(wire))}
		pdu.Command(wire, &command.Command)
		c.dispatch(command)
	case pdu.TypeH2CData:
		command := c.writes[pdu.TransferOf(wire).CID]
		command.data = append(command.data, frame.Data(wire)...)
		c.schedule(command)
	default:
		c.cut()
	}
	return true
}

func (c *simConn) dispatch(command *simCommand) {
	c.pairUp(command)
	switch size := command.SGL().Length; {
	case c.controller == nil:
		status, result := c.connect(&command.Command, command.data)
		c.respond(command.CID, status, result)
	case c.qid == 0:
		c.controller.execute(&command.Command)
	case command.Opcode&1 == 1 && len(command.data) == 0:
		c.writes[command.CID] = command
		wire := make([]byte, pdu.MaxDataOffset)
		c.send(wire[:c.tx.PutR2T(wire, pdu.Transfer{CID: command.CID, Length: size}).Bytes])
	default:
		c.schedule(command)
	}
}

// schedule takes on a command once it has all its data.
func (c *simConn) schedule(command *simCommand) {
	size := int(command.SGL().Length)
	if command.Opcode&1 == 1 && len(command.data) < size {
		return
	}
	if mdts := c.controller.identity.MDTS; mdts != 0 && size > nvme.PageBytes<<mdts {
		c.world.t.Fatalf("a command of %d bytes is over the limit of %s", size, c.port.address)
	}
	delete(c.writes, command.CID)
	if command.complete = true; command.Fuse() != 0 {
		if command = command.wholePair(); command == nil {
			return
		}
	}
	c.port.io = append(c.port.io, command.Command)
	if c.port.intercept != nil {
		c.port.intercept(command)
	}
	if ns := c.controller.subsystem.namespaces[command.NSID]; ns != nil {
		ns.reservations.admit(command)
	}
	c.world.after(command.delay, func() {
		if c.controller.alive() || command.outlivesController {
			command.run()
		}
	})
}

func (command *simCommand) run() {
	c := command.conn
	ns := c.controller.subsystem.namespaces[command.NSID]
	var read []byte
	switch {
	case command.status != nvme.Success:
	case ns == nil:
		command.status = nvme.InvalidNamespace | nvme.DoNotRetry
	case c.port.ana != 0 && !c.port.ana.usable():
		command.status = nvme.ANAInaccessible
	case command.corrupt && len(command.data) > 0:
		command.status = nvme.TransientTransportError
	case command.Opcode >= nvme.OpReservationRegister:
		read = ns.reservations.execute(command)
	case command.partner != nil:
		command.compareAndWrite(ns)
	default:
		read = command.access(ns)
	}
	if command.mute {
		c.world.after(10*time.Second, c.cut) // TCP finds the connection dead.
		return
	}
	c.world.whenHeard(c.port, func() {
		if command.partner != nil {
			command.answerPair()
			return
		}
		c.sendData(command.CID, read, command.corrupt)
		c.respond(command.CID, command.status, 0)
	})
}

func (command *simCommand) access(ns *simNamespace) (read []byte) {
	controller := command.conn.controller
	lba, blocks := command.LBA(), uint64(command.Blocks())
	switch command.Opcode {
	case nvme.OpFlush:
		controller.unflushed = 0
		copy(ns.flushed, ns.data)
		return nil
	case nvme.OpDatasetManagement:
		ranges := make([]nvme.DSMRange, command.CDW10&0xff+1)
		_ = nvme.Unmarshal(command.data, ranges)
		for _, r := range ranges {
			clear(ns.data[r.LBA<<ns.format.LBADS:][:uint64(r.Blocks)<<ns.format.LBADS])
		}
		lba, blocks, command.data = 0, 0, nil
	}
	target := ns.data[lba<<ns.format.LBADS:][:blocks<<ns.format.LBADS]
	if command.Opcode == nvme.OpRead {
		return slices.Clone(target)
	}
	clear(target)
	copy(target, command.data)
	command.conn.world.landed++
	if check := command.conn.world.afterWrite; check != nil {
		check()
	}
	if command.CDW12&nvme.ForceUnitAccess == 0 || ns.flushed != nil {
		controller.unflushed++
	}
	return nil
}

func (c *simConn) sendData(cid uint16, data []byte, corrupt bool) {
	for offset := 0; offset < len(data); {
		size, flags := len(data)-offset, pdu.FlagLast
		if c.qid != 0 {
			size = (c.world.cutAnywhere(size) + 3) &^ 3
		}
		if offset+size < len(data) {
			flags = 0
		}
		wire := make([]byte, pdu.MaxDataOffset+size+pdu.DigestBytes)
		frame := c.tx.PutData(wire, pdu.Transfer{CID: cid, Offset: uint32(offset), Length: uint32(size)}, flags)
		copy(frame.Data(wire), data[offset:])
		frame.PutDataDigest(wire, pdu.Digest(frame.Data(wire)))
		if corrupt && offset == 0 {
			frame.Data(wire)[0] ^= 1
		}
		c.send(wire[:frame.Bytes])
		offset += size
	}
}

func (c *simConn) respond(cid uint16, status nvme.Status, result uint64) {
	completion := nvme.Completion{Result: result, CID: cid, SQID: c.qid}
	completion.SetStatus(status)
	wire := make([]byte, pdu.MaxDataOffset)
	c.send(wire[:c.tx.PutResponse(wire, &completion).Bytes])
}
