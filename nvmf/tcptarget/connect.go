package tcptarget

import (
	"time"

	"go.uber.org/zap"

	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvmf"
)

// What Connect returns to name a bad parameter: its offset, in the command or in the data (NVMe 2.1, 6.3).
const (
	inConnectData = 1 << 16

	badQueueID      = 42
	badQueueSize    = 44
	badHostID       = inConnectData
	badControllerID = inConnectData | 16
	badSubsystemNQN = inConnectData | 256
	badHostNQN      = inConnectData | 512
)

const (
	disableFlowControl = 1 << 18 // in CDW11 (NVMe 2.1, 6.3)
	maxControllerID    = 0xffef  // Higher values are reserved (NVMe 2.1, 6.3).
	// sglSupport is SGLS: data blocks at any alignment, offsets into a capsule, and transport data blocks
	// (NVMe 1.4, 5.15.2.2; NVMe/TCP 1.0, 3.3.2).
	sglSupport = 1<<0 | 1<<20 | 1<<21
)

// connectRequest is a decoded Connect command.
type connectRequest struct {
	nvme.ConnectData
	subsystemNQN string
	hostNQN      string
	qid          uint16
	keepAlive    time.Duration
}

// refusal is why a Connect failed. The zero value is success.
type refusal struct {
	status    nvme.Status
	parameter uint64
	reason    string
}

func invalid(parameter uint64, reason string) refusal {
	return refusal{nvme.ConnectInvalidParameters | nvme.DoNotRetry, parameter, reason}
}

// fabrics takes Connect first and only once, and properties only on the admin queue (NVMe 2.1, 6.3, 6.5 and 6.6).
func (c *connection) fabrics(m *command) nvme.Status {
	switch kind := uint8(m.Command.NSID); {
	case (kind == nvme.FabricsConnect) != (c.association == nil):
		return nvme.CommandSequenceError | nvme.DoNotRetry
	case kind == nvme.FabricsConnect:
		return c.connect(m)
	case kind == nvme.FabricsPropertyGet && c.queue == nil:
		return c.association.getProperty(m)
	case kind == nvme.FabricsPropertySet && c.queue == nil:
		return c.association.setProperty(&m.Command)
	}
	return nvme.InvalidOpcode | nvme.DoNotRetry
}

func (c *connection) connect(m *command) nvme.Status {
	command := &m.Command
	if status := m.checkLength(nvme.ConnectDataBytes); status != nvme.Success {
		return status
	}
	request := connectRequest{qid: uint16(command.CDW10 >> 16), keepAlive: time.Duration(command.CDW12) * time.Millisecond}
	if uint16(command.CDW10) != 0 || nvme.Unmarshal(m.data, &request.ConnectData) != nil {
		return nvme.ConnectIncompatibleFormat | nvme.DoNotRetry
	}
	request.subsystemNQN, request.hostNQN = nvme.Text(request.SUBNQN[:]), nvme.Text(request.HOSTNQN[:])
	entries := command.CDW11&0xffff + 1

	refused := invalid(badQueueSize, "the queue size is out of range")
	if entries >= 2 && entries <= queueEntries { // (NVMe 1.4, 4.1.3)
		refused = c.join(&request)
	}
	if refused.status != nvme.Success {
		c.server.log.Warn("connect refused", zap.String("peer", c.peer), zap.String("host", request.hostNQN),
			zap.String("subsystem", request.subsystemNQN), zap.String("reason", refused.reason))
		m.Result = refused.parameter
		return refused.status
	}
	c.deadline.Stop()
	c.qid, c.entries, c.head = request.qid, uint16(entries), 1
	c.flowControl = command.CDW11&disableFlowControl == 0
	m.Result = uint64(c.association.id)
	if c.qid == 0 {
		c.server.log.Info("host connected", zap.String("peer", c.peer), zap.String("host", request.hostNQN),
			zap.String("subsystem", request.subsystemNQN), zap.Uint16("controller", c.association.id))
	}
	return nvme.Success
}

func (c *connection) join(request *connectRequest) refusal {
	c.server.mu.Lock()
	defer c.server.mu.Unlock()
	switch e := c.server.exports[request.subsystemNQN]; {
	case e == nil || !e.access.offers(c.port):
		return invalid(badSubsystemNQN, "this port has no such subsystem")
	case !e.access.admits(request.hostNQN): // Its form is not checked: SPDK's tools may send none.
		return refusal{status: nvme.ConnectInvalidHost | nvme.DoNotRetry, reason: "the host is not in the subsystem's list"}
	case request.qid == 0:
		return c.associate(e, request)
	default:
		return c.addQueue(e, request)
	}
}

func (c *connection) associate(e *export, request *connectRequest) refusal {
	if request.CNTLID != nvme.AnyController {
		return invalid(badControllerID, "controllers are dynamic")
	}
	if len(e.associations) == maxControllerID {
		return refusal{status: nvme.ConnectControllerBusy, reason: "every controller ID is in use"}
	}
	for taken := true; taken; taken = e.associations[e.lastID] != nil {
		e.lastID = e.lastID%maxControllerID + 1
	}
	a := &association{
		export: e, id: e.lastID, hostNQN: request.hostNQN, hostID: request.HostID,
		admin: c, queues: make(map[uint16]*connection),
	}
	a.controller = e.subsystem.NewController(c.poller, nvmf.ControllerConfig{
		ID: a.id, SGLS: sglSupport,
		Fabrics: &nvmf.FabricsConfig{
			HostID: request.HostID, QueueEntries: queueEntries, InCapsuleBytes: c.server.config.InCapsuleBytes,
			KeepAlive: request.keepAlive, Expired: func() { c.close(errKeepAlive) },
			DiscoveryLog: a.discoveryLog,
		},
	})
	e.associations[a.id], c.association = a, a
	return refusal{}
}

// addQueue joins an I/O queue to an enabled controller of the same host (NVMe 2.1, 6.3).
func (c *connection) addQueue(e *export, request *connectRequest) refusal {
	a := e.associations[request.CNTLID]
	switch {
	case a == nil:
		return invalid(badControllerID, "there is no such controller")
	case a.hostNQN != request.hostNQN:
		return invalid(badHostNQN, "the controller belongs to another host")
	case a.hostID != request.HostID:
		return invalid(badHostID, "the controller belongs to another host")
	case request.qid > nvmf.MaxQueues || request.subsystemNQN == nvme.DiscoveryNQN:
		return invalid(badQueueID, "the queue ID is out of range")
	case !a.enabled:
		return refusal{status: nvme.CommandSequenceError | nvme.DoNotRetry, reason: "the controller is not enabled"}
	case a.queues[request.qid] != nil:
		return refusal{status: nvme.CommandSequenceError | nvme.DoNotRetry, reason: "the queue is connected already"}
	}
	a.queues[request.qid], c.association = c, a
	c.queue = a.controller.NewQueue(c.poller, request.qid)
	c.receiver.window = ioWindowBytes
	return refusal{}
}
