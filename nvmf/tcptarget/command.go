package tcptarget

import (
	"slices"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvmf"
	"github.com/npid-project/npid/tcp/pdu"
)

// The low bits of an opcode, or of a Fabrics command type, give the direction of its data (NVMe 1.4, 5 and 6).
const (
	directionMask = 3
	fromHost      = 1
	toHost        = 2
)

type stage uint8

const (
	stageFree      stage = iota
	stageStarved         // waiting for a buffer
	stageAsking          // its R2T is waiting for a batch
	stageReceiving       // waiting for H2CData
	stagePairing         // waiting for the other command of a fused pair
	stageExecuting
	stageAnswering
)

// command is one place in a submission queue.
type command struct {
	nvmf.Request
	connection *connection
	tag        uint16
	stage      stage

	data     []byte // what the SGL describes
	buffer   []byte // from the poller's pool
	allotted bool   // buffer is the connection's reserve
	bounce   []byte // keeps in-capsule data that outlives the receive buffer
	received int

	sglStatus nvme.Status // reported only if the command turns out to have data
	damaged   bool
	sendsData bool
	dropped   bool // by a reset: the host gets no response

	fused   bool     // it is to run as part of a fused pair
	partner *command // the other part, once its capsule has come
}

func (c *connection) newCommand() *command {
	if last := len(c.free) - 1; last >= 0 {
		m := c.free[last]
		c.free = c.free[:last]
		return m
	}
	if len(c.commands) >= int(c.entries) {
		return nil
	}
	m := &command{connection: c, tag: uint16(len(c.commands))}
	m.Transport = m
	c.commands = append(c.commands, m)
	return m
}

func (c *connection) takeCommand(wire, inCapsule []byte, intact bool) error {
	m := c.newCommand()
	if m == nil { // (NVMe 2.1, 3.3.2)
		return pdu.Errorf(pdu.SequenceError, 0, "more than %d commands are outstanding", c.entries)
	}
	if c.head++; c.head >= c.entries {
		c.head = 0
	}
	pdu.Command(wire, &m.Command)
	m.data, m.received, m.Result = nil, 0, 0
	m.damaged, m.sendsData, m.dropped = !intact, false, false

	sgl := m.Command.SGL()
	m.sglStatus = m.checkSGL(sgl, len(inCapsule))
	if c.unpaired != nil || m.Command.Fuse() != 0 {
		c.pairUp(m)
	}
	switch {
	case m.sglStatus != nvme.Success || m.damaged:
		m.execute()
	case sgl.Type == nvme.SGLInCapsule:
		m.executeInPlace(inCapsule[sgl.Address:][:sgl.Length])
	case m.fused:
		m.askForFusedData()
	case len(c.starved) > 0 || !m.takeBuffer():
		m.stage = stageStarved
		c.starved = append(c.starved, m)
	default:
		m.proceed()
	}
	return nil
}

func (m *command) direction() uint8 {
	if m.Command.Opcode == nvme.OpFabrics {
		return uint8(m.Command.NSID) & directionMask
	}
	return m.Command.Opcode & directionMask
}

// checkSGL returns Success only for a descriptor of some data that we can move (NVMe/TCP 1.0, 3.3.2).
func (m *command) checkSGL(sgl nvme.SGLDescriptor, inCapsuleBytes int) nvme.Status {
	direction := m.direction()
	switch {
	case m.Command.Flags&nvme.FlagsPSDTMask == 0 || direction != fromHost && direction != toHost:
		return nvme.InvalidField
	case sgl.Length == 0 || sgl.Length > bdev.MaxTransferBytes:
		return nvme.InvalidSGLLength
	case sgl.Type == nvme.SGLTransportData && inCapsuleBytes == 0:
		return nvme.Success
	case sgl.Type != nvme.SGLInCapsule || direction != fromHost:
		return nvme.InvalidSGLType
	case sgl.Address > uint64(inCapsuleBytes):
		return nvme.InvalidSGLOffset
	case uint64(sgl.Length) > uint64(inCapsuleBytes)-sgl.Address:
		return nvme.InvalidSGLLength
	}
	return nvme.Success
}

// proceed goes on with a command that has its buffer.
func (m *command) proceed() {
	if m.direction() == toHost {
		m.execute()
		return
	}
	m.stage = stageAsking
	m.connection.enqueue(m)
}

func (c *connection) feedStarved() {
	for len(c.starved) > 0 && c.starved[0].takeBuffer() {
		m := c.starved[0]
		c.starved = slices.Delete(c.starved, 0, 1)
		m.proceed()
	}
}

// takeData takes the next H2CData. After a bad digest the rest must still arrive
// before the command can fail (NVMe/TCP 1.0, 3.5).
func (m *command) takeData(data []byte, intact bool) {
	m.damaged = m.damaged || !intact
	if len(data) == len(m.data) {
		m.executeInPlace(data)
		return
	}
	m.received += copy(m.data[m.received:], data)
	if m.received == len(m.data) {
		m.execute()
	}
}

// executeInPlace runs the command on data in the receive buffer, and copies that only if the device makes it wait.
func (m *command) executeInPlace(data []byte) {
	m.data = data
	m.execute()
	if m.stage != stageExecuting {
		return
	}
	m.connection.poller.Accel().Drain()
	if m.buffer != nil {
		m.data = m.buffer[:copy(m.buffer, data)]
	} else {
		m.bounce = append(m.bounce[:0], data...)
		m.data = m.bounce
	}
	m.Region.Bytes = m.data
}

func (m *command) execute() {
	if m.fused {
		m.awaitPartner()
		return
	}
	c := m.connection
	m.stage = stageExecuting
	c.executing++
	switch a := c.association; {
	case m.damaged:
		m.fail(nvme.TransientTransportError)
	case m.Command.Opcode == nvme.OpFabrics:
		m.finish(c.fabrics(m))
	case c.queue != nil:
		c.placement.Count(0) // It never moves, so all that matters is that its poller samples its load.
		c.queue.Execute(&m.Request)
	case a != nil && a.configuration&nvme.CCEnable != 0:
		a.controller.Admin(&m.Request)
	default:
		m.fail(nvme.CommandSequenceError | nvme.DoNotRetry)
	}
}

func (m *command) fail(status nvme.Status) {
	if c := m.connection; c.association != nil {
		status = c.association.controller.LogError(c.qid, &m.Command, status)
	}
	m.finish(status)
}

func (m *command) finish(status nvme.Status) {
	m.Status = status
	m.Complete(&m.Request)
}

func (m *command) checkLength(bytes int) nvme.Status {
	// Linux sends room for 256 ranges, however many it uses.
	padded := m.Command.Opcode == nvme.OpDatasetManagement && len(m.data) > bytes
	switch {
	case m.sglStatus != nvme.Success:
		return m.sglStatus | nvme.DoNotRetry
	case len(m.data) != bytes && !padded:
		return nvme.InvalidSGLLength | nvme.DoNotRetry
	}
	return nvme.Success
}

// Map implements nvmf.Transport.
func (m *command) Map(r *nvmf.Request, bytes int, toHost bool) nvme.Status {
	status := m.checkLength(bytes)
	if status == nvme.Success {
		m.sendsData, r.Region.Bytes = toHost, m.data
		r.Data().AppendCopy(&r.Region)
	}
	return status
}

// Complete implements nvmf.Transport.
func (m *command) Complete(*nvmf.Request) {
	c := m.connection
	if c.phase == phaseOpen && !m.dropped {
		m.stage = stageAnswering
		c.enqueue(m)
	} else {
		m.release()
	}
	c.commandEnded()
}

func (m *command) release() {
	c := m.connection
	m.freeBuffer()
	m.stage, m.data, m.Region.Bytes = stageFree, nil, nil
	c.free = append(c.free, m)
}
