package tcptarget_test

import (
	"errors"
	"net/netip"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/npid-project/npid/internal/pollertest"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvmf"
	"github.com/npid-project/npid/nvmf/tcptarget"
)

var (
	flush        = nvme.Command{Opcode: nvme.OpFlush, NSID: 1}
	keepAlive    = nvme.Command{Opcode: nvme.AdminKeepAlive}
	requestEvent = nvme.Command{Opcode: nvme.AdminAsyncEvent}
)

func enableEvents(mask uint32) nvme.Command {
	return nvme.Command{Opcode: nvme.AdminSetFeatures, CDW10: uint32(nvme.FeatureAsyncEventConfig), CDW11: mask}
}

func TestBadConfigurations(t *testing.T) {
	pollers := pollertest.Start(t, 1)
	for _, config := range []tcptarget.Config{{}, {Pollers: pollers, InCapsuleBytes: 100}, {Pollers: pollers, MaxH2CData: 512}} {
		if _, err := tcptarget.NewServer(config); err == nil {
			t.Errorf("%+v was accepted", config)
		}
	}
	g := newRig(t, tcptarget.Config{Pollers: pollers})
	equal(t, "a second export is refused", errors.Is(g.server.AddSubsystem(g.subsystem, tcptarget.Access{}), tcptarget.ErrSubsystemExists), true)
	equal(t, "discovery stays", errors.Is(g.server.RemoveSubsystem(nvme.DiscoveryNQN), tcptarget.ErrNoSubsystem), true)
	g.server.Close()
	_, err := g.server.Listen("127.0.0.1:0")
	equal(t, "a closed server refuses", errors.Is(err, tcptarget.ErrClosed), true)
}

func TestConnectIsRefused(t *testing.T) {
	g := newRig(t, tcptarget.Config{})
	const otherHost = hostNQN + "2"
	must(t, g.server.SetAccess(subsystemNQN, tcptarget.Access{Hosts: []string{hostNQN, otherHost}}))
	_, id := g.enabled(adminConnection())
	queue := g.initialized(bothDigests)
	queue.ok(queue.connect(adminConnection().queue(id, 1)))
	disabled := g.initialized(bothDigests)
	disabledID := uint16(disabled.ok(disabled.connect(adminConnection())).Result)

	for name, test := range map[string]struct {
		edit      func(*connection)
		want      nvme.Status
		parameter uint64
	}{
		"unknown subsystem":  {func(c *connection) { c.subsystem += "2" }, nvme.ConnectInvalidParameters, 1<<16 | 256},
		"unlisted host":      {func(c *connection) { c.host += "3" }, nvme.ConnectInvalidHost, 0},
		"one entry":          {func(c *connection) { c.entries = 1 }, nvme.ConnectInvalidParameters, 44},
		"65536 entries":      {func(c *connection) { c.entries = 65536 }, nvme.ConnectInvalidParameters, 44},
		"static controller":  {func(c *connection) { c.controller = 5 }, nvme.ConnectInvalidParameters, 1<<16 | 16},
		"unknown controller": {func(c *connection) { *c = c.queue(99, 2) }, nvme.ConnectInvalidParameters, 1<<16 | 16},
		"another's":          {func(c *connection) { *c, c.host = c.queue(id, 2), otherHost }, nvme.ConnectInvalidParameters, 1<<16 | 512},
		"queue 65":           {func(c *connection) { *c = c.queue(id, 65) }, nvme.ConnectInvalidParameters, 42},
		"queue in use":       {func(c *connection) { *c = c.queue(id, 1) }, nvme.CommandSequenceError, 0},
		"not enabled":        {func(c *connection) { *c = c.queue(disabledID, 1) }, nvme.CommandSequenceError, 0},
	} {
		c := adminConnection()
		test.edit(&c)
		response := g.initialized(bothDigests).connect(c)
		equal(t, name, response.Status(), test.want|nvme.DoNotRetry)
		equal(t, name+" parameter", response.Result, test.parameter)
	}

	for name, response := range map[string]nvme.Completion{
		"command before Connect":  g.initialized(bothDigests).run(keepAlive),
		"property before Connect": g.initialized(bothDigests).run(setCC(nvme.CCEnable)),
		"command before enabling": disabled.run(keepAlive),
		"second Connect":          disabled.connect(adminConnection()),
	} {
		equal(t, name, response.Status().Code(), nvme.CommandSequenceError)
	}
	property := queue.run(setCC(0))
	equal(t, "property on an I/O queue", property.Status().Code(), nvme.InvalidOpcode)
}

// stallWrite leaves a write with the device.
func (g *rig) stallWrite(queue *peer) {
	g.device.Stall()
	queue.write(queue.capsule(blockCommand(nvme.OpWrite, 0, 0, blockBytes), noise(1, blockBytes)))
	eventually(g, "the device holds the write", func() bool { return g.device.Stalled() == 1 })
}

func TestControllerEndsWithItsWrites(t *testing.T) {
	for name, end := range map[string]func(g *rig){
		"subsystem removed": func(g *rig) { must(g, g.server.RemoveSubsystem(subsystemNQN)) },
		"host delisted": func(g *rig) {
			must(g, g.server.SetAccess(subsystemNQN, tcptarget.Access{Hosts: []string{hostNQN + "2"}}))
		},
		"port closed":   func(g *rig) { g.port.Close() },
		"server closed": func(g *rig) { g.server.Close() },
	} {
		t.Run(name, func(t *testing.T) {
			g := newRig(t, tcptarget.Config{})
			admin, queue := g.associate(bothDigests)
			equal(t, "the host is listed", slices.Equal(g.server.Hosts(subsystemNQN), []string{hostNQN}), true)
			admin.write(admin.capsule(requestEvent, nil))
			g.stallWrite(queue)
			end(g)
			equal(t, "writes left", g.device.Stalled(), 0)
			equal(t, "hosts left", len(g.server.Hosts(subsystemNQN)), 0)
			admin.expectEnd()
			queue.expectEnd()
		})
	}
}

func TestSilentOrDepartedHostLosesItsQueues(t *testing.T) {
	for name, leave := range map[string]func(admin *peer){
		"admin queue closed": func(admin *peer) { admin.socket.Close() },
		"keep-alive expired": func(admin *peer) {
			admin.write(admin.capsule(nvme.Command{Opcode: nvme.AdminSetFeatures, CDW10: uint32(nvme.FeatureKeepAliveTimer), CDW11: 100}, nil))
		},
	} {
		t.Run(name, func(t *testing.T) {
			g := newRig(t, tcptarget.Config{})
			admin, queue := g.associate(bothDigests)
			g.stallWrite(queue)
			leave(admin)
			queue.expectEnd()
			eventually(t, "the write is cancelled", func() bool { return g.device.Stalled() == 0 })
		})
	}
}

func TestResetEndsQueuesAndDropsEventRequests(t *testing.T) {
	g := newRig(t, tcptarget.Config{})
	admin, queue := g.associate(bothDigests)
	admin.fetch(nvme.Command{Opcode: nvme.AdminIdentify, CDW10: uint32(nvme.CNSController)}, nvme.IdentifyBytes)
	queue.ok(queue.run(nvme.Command{Opcode: nvme.OpWriteZeroes, NSID: 1})) // for the shutdown to flush
	admin.write(admin.capsule(requestEvent, nil))
	g.stallWrite(queue)
	admin.ok(admin.run(setCC(0)))
	eventually(t, "RDY falls", func() bool { return admin.csts() == 0 })
	equal(t, "writes left", g.device.Stalled(), 0)
	queue.expectEnd()

	admin.ok(admin.run(setCC(nvme.CCEnable)))
	admin.ok(admin.run(setCC(nvme.CCEnable | nvme.CCShutdownNormal)))
	equal(t, "CSTS while the flush stalls", admin.csts(), nvme.CSTSReady|nvme.CSTSShutdownBusy)
	g.device.Resume()
	eventually(t, "the shutdown completes", func() bool { return admin.csts() == nvme.CSTSReady|nvme.CSTSShutdownComplete })
}

func TestNamespaceEventReachesTheHost(t *testing.T) {
	g := newRig(t, tcptarget.Config{})
	admin, _ := g.associate(bothDigests)
	admin.ok(admin.run(enableEvents(nvme.NoticeNamespaceChanged)))
	must(t, g.subsystem.RemoveNamespace(1))
	equal(t, "event", nvme.AsyncEvent(admin.ok(admin.run(requestEvent)).Result), nvme.EventNamespaceChanged)
}

func TestConnectionsAreLimitedAndMustConnectInTime(t *testing.T) {
	g := newRig(t, tcptarget.Config{MaxConnections: 2})
	_, queue := g.associate(bothDigests)
	g.dial().expectEnd()
	queue.ok(queue.run(flush))

	newRig(t, tcptarget.Config{ConnectTimeout: time.Millisecond}).dial().expectEnd()
}

// discover returns "NQN address" for each entry of the discovery log.
func (p *peer) discover() (entries []string, generation uint64) {
	const length = 8 * nvme.DiscoveryEntryBytes
	log := p.fetch(nvme.GetLogPage(nvme.LogDiscovery, 0, 0, length), length)
	var header nvme.DiscoveryHeader
	must(p, nvme.Unmarshal(log, &header))
	for i := range int(header.Records) {
		var entry nvme.DiscoveryEntry
		must(p, nvme.Unmarshal(log[(i+1)*nvme.DiscoveryEntryBytes:], &entry))
		port, err := strconv.Atoi(nvme.Text(entry.TRSVCID[:]))
		must(p, err)
		address := netip.MustParseAddr(nvme.Text(entry.TRADDR[:]))
		equal(p, "the family is IPv6", entry.ADRFAM == nvme.FamilyIPv6, address.Is6())
		entries = append(entries, nvme.Text(entry.SUBNQN[:])+" "+netip.AddrPortFrom(address, uint16(port)).String())
	}
	return entries, header.Generation
}

func discoveryConnection() connection {
	c := adminConnection()
	c.subsystem = nvme.DiscoveryNQN
	return c
}

func TestDiscoveryListsWhatTheHostMayUseAndAnnouncesChanges(t *testing.T) {
	g := newRig(t, tcptarget.Config{})
	p, _ := g.enabled(discoveryConnection())
	p.ok(p.run(enableEvents(nvme.NoticeDiscoveryChanged)))
	_, first := p.discover()
	p.write(p.capsule(requestEvent, nil))

	second, err := g.server.Listen("127.0.0.1:0")
	must(t, err)
	equal(t, "event", nvme.AsyncEvent(p.ok(p.response()).Result), nvme.EventDiscoveryChanged)
	for suffix, access := range map[string]tcptarget.Access{
		"-hidden": {Hosts: []string{hostNQN + "2"}},
		"-listed": {Hosts: []string{hostNQN}, Ports: []*tcptarget.Port{second}},
	} {
		subsystem, err := nvmf.NewSubsystem(nvmf.SubsystemConfig{NQN: subsystemNQN + suffix})
		must(t, err)
		must(t, g.server.AddSubsystem(subsystem, access))
	}
	want := []string{
		subsystemNQN + " " + g.port.Addr().String(),
		subsystemNQN + " " + second.Addr().String(),
		subsystemNQN + "-listed " + second.Addr().String(),
	}
	if entries, generation := p.discover(); !slices.Equal(entries, want) || generation <= first {
		t.Errorf("generation %d (after %d) lists %q, want %q", generation, first, entries, want)
	}

	elsewhere := adminConnection()
	elsewhere.subsystem += "-listed"
	response := g.initialized(bothDigests).connect(elsewhere)
	equal(t, "Connect at the wrong port", response.Status().Code(), nvme.ConnectInvalidParameters)
}

func TestIPv6(t *testing.T) {
	g := newRig(t, tcptarget.Config{})
	port, err := g.server.Listen("[::1]:0")
	if err != nil {
		t.Skipf("this machine has no IPv6 loopback: %v", err)
	}
	g.port.Close()
	g.port = port
	p, _ := g.enabled(discoveryConnection())
	if entries, _ := p.discover(); !slices.Equal(entries, []string{subsystemNQN + " " + port.Addr().String()}) {
		t.Errorf("the log lists %q", entries)
	}
	_, queue := g.associate(bothDigests)
	queue.ok(queue.run(flush))
}
