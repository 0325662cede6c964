package model

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/google/uuid"
	"golang.org/x/sync/errgroup"

	"github.com/npid-project/npid/bdev/intent"
	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/control/qmp"
	"github.com/npid-project/npid/internal/control/store"
	"github.com/npid-project/npid/nvmf/tcptarget"
)

// startingDevices is how many start at once. Each spends its time waiting for pollers.
const startingDevices = 16

// Open brings back what was stored, and adopts the hosts that a predecessor
// left. It waits for no target. A device that cannot start stays, as failed.
func Open(parts Parts, state *store.State) (*Model, error) {
	m, err := newModel(parts, state.HostID)
	if err != nil {
		return nil, err
	}
	if err := m.load(state); err != nil {
		m.cancel()
		m.target.close()
		return nil, fmt.Errorf("%w: %w", store.ErrDamaged, err)
	}
	// A front end runs its predecessor's commands at once, so its disks come first.
	adopted := map[string]bool{}
	for _, name := range parts.Descriptors.Names("") {
		deviceName, _, _ := strings.Cut(name, ".")
		adopted[deviceName] = true
	}
	var starting errgroup.Group
	starting.SetLimit(startingDevices)
	for _, d := range m.allDevices() {
		starting.Go(func() error { m.restoreDevice(d, adopted[d.name]); return nil })
	}
	_ = starting.Wait()
	m.resumeSharers()
	m.intents.Commit()
	m.dropLeftovers()
	m.watchStoredKeys()
	go m.watchGuestMemory()
	go m.watchHealth()
	return m, nil
}

func newModel(parts Parts, hostID uuid.UUID) (*Model, error) {
	c := parts.Config
	intents, err := intent.Open(c.RunDir, c.StateDir, parts.Uptime, parts.Log)
	if err != nil {
		return nil, err
	}
	server, err := tcptarget.NewServer(tcptarget.Config{Pollers: parts.DataPath.Pollers, Balancer: parts.DataPath.Balancer, Log: parts.Log})
	if err != nil {
		return nil, err
	}
	m := &Model{
		parts: parts, config: c, log: parts.Log, started: time.Now(), intents: intents, keyServices: c.Keys.Client(),
		hostID:      hostID,
		hostNQN:     cmp.Or(c.Fabric.HostNQN, uuidNQNPrefix+hostID.String()),
		target:      &tcpTarget{server: server, ports: map[string]*tcptarget.Port{}, users: map[*tcptarget.Port]int{}},
		deviceQuota: quota{what: "devices", limit: c.Devices.Max},
		volumeQuota: quota{what: "volumes", limit: c.Volumes.Max},
		devices:     map[string]*device{}, volumes: map[uuid.UUID]*volume{},
		locks: map[any]chan struct{}{}, changed: make(chan struct{}),
	}
	m.ctx, m.cancel = context.WithCancel(context.Background())
	if network, address, err := config.SplitAddress(c.QMP.Address); err == nil {
		var buses []qmp.Bus
		for _, bus := range c.QMP.Buses {
			buses = append(buses, qmp.Bus(bus))
		}
		m.qemu = qmp.New(network, address, buses, c.QMP.Timeout)
	}
	return m, nil
}

// load fills the maps. What is stored counts against the limits, but is never refused by them.
func (m *Model) load(state *store.State) error {
	for _, record := range state.Devices {
		d, err := m.newDevice(record)
		if err != nil {
			return fmt.Errorf("device %s: %w", record.Name, err)
		}
		m.devices[d.name] = d
	}
	for _, record := range state.Volumes {
		id, err := uuid.Parse(record.Spec.Id)
		d := m.devices[record.Device]
		if err != nil || d == nil || d.volumes[record.NSID] != nil {
			return fmt.Errorf("volume %s has no place of its own on device %s", record.Spec.Id, record.Device)
		}
		v := m.newVolume(id, record)
		v.device, m.volumes[id], d.volumes[v.nsid] = d, v, v
	}
	m.deviceQuota.used.Store(int64(len(m.devices)))
	m.volumeQuota.used.Store(int64(len(m.volumes)))
	return nil
}
