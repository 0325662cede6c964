package remote

import (
	"encoding/binary"
	"maps"
	"net"
	"slices"
	"time"

	"github.com/npid-project/npid/internal/reservation"
	"github.com/npid-project/npid/nvme"
)

// simPort is one address of the simulated target. Its fields say how it behaves.
type simPort struct {
	address    string
	subsystems []*simSubsystem
	log        []nvme.DiscoveryEntry
	generation uint64

	down, silent bool
	dialTime     time.Duration
	refusesHost  bool
	bare         bool     // it has no digests, keep-alive, features or events
	ana          ANAState // zero for a target without ANA
	anaLogState  ANAState // if set, what the log says in spite of ana
	identify     func(*nvme.IdentifyController)
	maxQueues    int
	firstID      uint16 // of its controllers
	limits       nvme.IdentifyNVMController
	// describe may change what this port says of a namespace.
	describe func(*nvme.IdentifyNamespace)
	smart    nvme.SMARTLog
	// intercept may change what becomes of an I/O command.
	intercept func(*simCommand)

	dials       []time.Time
	controllers []*simController
	admin       []nvme.Command // all that it has received
	io          []nvme.Command
}

type simSubsystem struct {
	nqn        string
	namespaces map[uint32]*simNamespace
}

type simNamespace struct {
	nguid, uuid  [16]byte
	format       nvme.LBAFormat
	data         []byte
	commandSet   uint8
	flushed      []byte           // see withVolatileCache
	reservations *simReservations // nil if it has none
}

type simController struct {
	port      *simPort
	subsystem *simSubsystem // nil for discovery
	id        uint16
	hostID    [16]byte
	identity  nvme.IdentifyController
	admin     *simConn
	config    uint32

	keepAlive time.Duration
	expires   time.Time

	eventRequests []uint16
	events        []nvme.AsyncEvent
	changed       []uint32
	unflushed     int
}

func (c *simController) alive() bool { return time.Now().Before(c.expires) }

// live returns the port's I/O controllers that a host is connected to.
func (p *simPort) live() (live []*simController) {
	for _, c := range p.controllers {
		if c.subsystem != nil && c.admin.open() {
			live = append(live, c)
		}
	}
	return live
}

// list replaces the port's discovery log.
func (p *simPort) list(entries ...nvme.DiscoveryEntry) {
	p.log = entries
	p.generation++
	for _, c := range p.controllers {
		if c.subsystem == nil {
			c.raise(nvme.EventDiscoveryChanged)
		}
	}
}

// logEntry makes a referral if subNQN is the discovery NQN.
func logEntry(subNQN, address string) nvme.DiscoveryEntry {
	entry := nvme.DiscoveryEntry{TRTYPE: nvme.TransportTCP, ADRFAM: nvme.FamilyIPv4, SUBTYPE: nvme.SubtypeNVM}
	if subNQN == nvme.DiscoveryNQN {
		entry.SUBTYPE = nvme.SubtypeReferral
	}
	host, port, _ := net.SplitHostPort(address)
	copy(entry.SUBNQN[:], subNQN)
	nvme.PutASCII(entry.TRADDR[:], host)
	nvme.PutASCII(entry.TRSVCID[:], port)
	return entry
}

func (p *simPort) setANA(state ANAState) {
	p.ana = state
	for _, c := range p.live() {
		c.raise(nvme.EventANAChanged)
	}
}

func (p *simPort) announce(nsid uint32) {
	for _, c := range p.live() {
		if c.changed = append(c.changed, nsid); len(c.changed) == 1 {
			c.raise(nvme.EventNamespaceChanged)
		}
	}
}

func (c *simController) raise(events ...nvme.AsyncEvent) {
	c.events = append(c.events, events...)
	if len(c.events) > 0 && len(c.eventRequests) > 0 && !c.port.silent {
		c.admin.respond(c.eventRequests[0], nvme.Success, uint64(c.events[0]))
		c.events, c.eventRequests = c.events[1:], c.eventRequests[1:]
	}
}

func (c *simConn) connect(command *nvme.Command, wire []byte) (nvme.Status, uint64) {
	var data nvme.ConnectData
	_ = nvme.Unmarshal(wire, &data)
	p, name := c.port, nvme.Text(data.SUBNQN[:])
	if c.qid = uint16(command.CDW10 >> 16); c.qid != 0 {
		if c.controller = p.controllers[data.CNTLID-p.firstID]; !c.controller.alive() {
			return nvme.ConnectInvalidParameters, 0
		}
		return nvme.Success, 0
	}
	controller := &simController{port: p, id: p.firstID + uint16(len(p.controllers)), admin: c, keepAlive: time.Duration(command.CDW12) * time.Millisecond}
	controller.hostID = data.HostID
	if at := slices.IndexFunc(p.subsystems, func(s *simSubsystem) bool { return s.nqn == name }); at >= 0 {
		controller.subsystem = p.subsystems[at]
	} else if name != nvme.DiscoveryNQN {
		return nvme.ConnectInvalidParameters, 1<<16 | 256
	}
	if p.bare && controller.keepAlive != 0 {
		return nvme.InvalidField | nvme.DoNotRetry, 0
	} else if p.bare {
		controller.keepAlive = 2 * time.Minute
	}
	if p.refusesHost && controller.subsystem != nil {
		return nvme.ConnectInvalidHost, 0
	}
	controller.identity = nvme.IdentifyController{
		OAES: nvme.NoticeNamespaceChanged | nvme.NoticeANAChanged | nvme.NoticeDiscoveryChanged,
		ONCS: nvme.ONCSWriteZeroes | nvme.ONCSDatasetManagement | nvme.ONCSReservations, VWC: vwcPresent,
		FUSES: nvme.FUSESCompareAndWrite, ACWU: simFusedBlocks - 1,
		IOCCSZ: (nvme.CommandBytes + 4096) / 16, NN: 0xfffffffe, NANAGRPID: 0xfffffffe, ANATT: 4,
	}
	copy(controller.identity.SUBNQN[:], name)
	nvme.PutASCII(controller.identity.SN[:], "ORIGINAL")
	if controller.identity.CMIC = cmicManyControllers; p.ana != 0 {
		controller.identity.CMIC |= cmicReportsANA
	}
	if p.identify != nil {
		p.identify(&controller.identity)
	}
	controller.expires = time.Now().Add(controller.keepAlive)
	c.controller, p.controllers = controller, append(p.controllers, controller)
	return nvme.Success, uint64(controller.id)
}

func (c *simController) execute(command *nvme.Command) {
	c.port.admin = append(c.port.admin, *command)
	status, result, data := nvme.Success, uint64(0), []byte(nil)
	if c.port.bare && command.Opcode != nvme.OpFabrics && command.Opcode != nvme.AdminIdentify && command.Opcode != nvme.AdminGetLogPage {
		c.admin.respond(command.CID, nvme.InvalidOpcode|nvme.DoNotRetry, 0)
		return
	}
	switch command.Opcode {
	case nvme.OpFabrics:
		result = c.property(command)
	case nvme.AdminKeepAlive:
		c.expires = time.Now().Add(c.keepAlive)
	case nvme.AdminAsyncEvent:
		c.eventRequests = append(c.eventRequests, command.CID)
		c.raise()
		return
	case nvme.AdminSetFeatures:
		queues := uint64(uint16(c.port.maxQueues - 1))
		result = queues<<16 | queues
	case nvme.AdminIdentify:
		data = c.identify(uint8(command.CDW10), command.NSID)
	case nvme.AdminGetLogPage:
		log := c.log(uint8(command.CDW10))
		data = log[min(len(log), int(command.CDW12)):]
	default:
		status = nvme.InvalidField
	}
	if size := command.SGL().Length; size > 0 && command.Opcode != nvme.AdminSetFeatures {
		c.admin.sendData(command.CID, append(data, make([]byte, size)...)[:size], false)
	}
	c.admin.respond(command.CID, status, result)
}

func (c *simController) property(command *nvme.Command) uint64 {
	switch {
	case uint8(command.NSID) == nvme.FabricsPropertySet:
		c.config = command.CDW12
		return 0
	case command.CDW11 == nvme.RegCAP:
		return 31 // A small queue makes commands wait for slots.
	case c.config&nvme.CCShutdownNormal != 0:
		return uint64(nvme.CSTSReady | nvme.CSTSShutdownComplete)
	default:
		return uint64(nvme.CSTSReady)
	}
}

func (c *simController) identify(cns uint8, nsid uint32) (data []byte) {
	if cns == nvme.CNSController {
		return nvme.Marshal(&c.identity)
	}
	switch ns := c.subsystem.namespaces[nsid]; {
	case cns == nvme.CNSCommandSetController:
		return nvme.Marshal(&c.port.limits)
	case cns == nvme.CNSActiveNamespaces:
		return appendNSIDs(nil, slices.DeleteFunc(c.active(), func(active uint32) bool { return active <= nsid }))
	case ns == nil:
		return nil
	case cns == nvme.CNSNamespace:
		id := nvme.IdentifyNamespace{NSZE: uint64(len(ns.data) >> ns.format.LBADS), NGUID: ns.nguid, ANAGRPID: 1, NMIC: nmicShared}
		if id.LBAF[0] = ns.format; ns.reservations != nil {
			id.RESCAP = reservation.Capabilities
		}
		if c.port.describe != nil {
			c.port.describe(&id)
		}
		return nvme.Marshal(&id)
	default:
		return append([]byte{nvme.DescriptorCommandSet, 1, 0, 0, ns.commandSet, nvme.DescriptorUUID, 16, 0, 0}, ns.uuid[:]...)
	}
}

func (c *simController) active() []uint32 { return slices.Sorted(maps.Keys(c.subsystem.namespaces)) }

func appendNSIDs(wire []byte, nsids []uint32) []byte {
	wire, _ = binary.Append(wire, binary.LittleEndian, nsids)
	return wire
}

func (c *simController) log(page uint8) (log []byte) {
	p := c.port
	switch page {
	case nvme.LogDiscovery:
		return append(nvme.Marshal(&nvme.DiscoveryHeader{Generation: p.generation, Records: uint64(len(p.log))}), nvme.Marshal(p.log)...)
	case nvme.LogChangedNamespaces:
		log, c.changed = appendNSIDs(nil, c.changed), nil
		return log
	case nvme.LogANA:
		state := p.ana
		if p.anaLogState != 0 {
			state = p.anaLogState
		}
		return appendANAGroup([]byte{8: 1, anaHeaderBytes - 1: 0}, 1, state, c.active())
	default:
		return nvme.Marshal(&p.smart)
	}
}

func appendANAGroup(wire []byte, group uint32, state ANAState, nsids []uint32) []byte {
	wire = appendNSIDs(wire, []uint32{group, uint32(len(nsids)), 0, 0, uint32(state), 0, 0, 0})
	return appendNSIDs(wire, nsids)
}
