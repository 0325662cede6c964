package sma

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/google/uuid"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/status"

	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/control/qmp"
	"github.com/npid-project/npid/internal/control/store"
	"github.com/npid-project/npid/nvmf/tcptarget"
)

const (
	// startingDevices is how many start at once. Each spends its time waiting for pollers.
	startingDevices = 16
	// unknownFenceTime is for a volume that was stored without one.
	unknownFenceTime = 30 * time.Second
)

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
	// A function runs its predecessor's commands at once, so its namespaces come first.
	adopted := map[string]bool{}
	for _, name := range parts.Descriptors.Names("") {
		deviceName, _, _ := strings.Cut(name, ".")
		adopted[deviceName] = true
	}
	marksLost, deadFor, settleMarks := m.checkMarks()
	var starting errgroup.Group
	starting.SetLimit(startingDevices)
	for _, d := range m.allDevices() {
		starting.Go(func() error {
			unlock, _ := m.lock(m.ctx, d.name) // A detach must not end before it can tell whether the device has a host.
			defer unlock()
			for _, v := range m.volumesOf(d) {
				m.restoreVolume(v, adopted[d.name], marksLost && deadFor < v.fenceTime())
			}
			if _, err := m.start(d, d.record.Spec); err != nil {
				m.log.Error("a stored device cannot start; create it again to retry", zap.String("device", d.name), zap.Error(d.frontErr))
			}
			if adopted[d.name] {
				m.holdUnreplayed(d)
			}
			return nil
		})
	}
	_ = starting.Wait()
	settleMarks()
	m.dropLeftovers()
	return m, nil
}

func newModel(parts Parts, hostID uuid.UUID) (*Model, error) {
	c := parts.Config
	if err := os.MkdirAll(filepath.Join(c.RunDir, markerFolder), 0o700); err != nil {
		return nil, err
	}
	server, err := tcptarget.NewServer(tcptarget.Config{Pollers: parts.DataPath.Pollers, Log: parts.Log})
	if err != nil {
		return nil, err
	}
	m := &Model{
		parts: parts, config: c, log: parts.Log, started: time.Now(),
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
		d, err := newDevice(record)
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

func (v *volume) fenceTime() time.Duration {
	return cmp.Or(v.record.Remote.FenceTime, unknownFenceTime)
}

var errNoKey = errors.New("its key is not stored; unlock it, or attach it again")

// restoreVolume opens a volume, or leaves it locked, or carries on with its detach.
// unsure means that writes may still land, whatever the marks say.
func (m *Model) restoreVolume(v *volume, adopted, unsure bool) {
	unlock, _ := m.lock(m.ctx, v.id) // Nobody can close the model yet.
	defer unlock()
	secrets, err := m.parts.Store.Unseal(v.record.Spec.Id, v.record.Sealed)
	if err == nil && v.record.Spec.Encryption != nil && secrets.Key == "" && (v.record.Detaching || !m.inheritKey(v, &secrets)) {
		err = errNoKey
	}
	// An adopted function knows which writes were in flight, and fences only those.
	replayed := adopted && err == nil && !v.record.Detaching
	if unsure || v.marker.has(fenced) || v.marker.has(written) && !replayed {
		v.heldUntil = m.started.Add(v.fenceTime())
		v.log.Info("holding I/O until the last process's writes can no longer land", zap.Time("until", v.heldUntil))
		v.marker.put(fenced, true)
		v.marker.unset(written)
	}
	if v.record.Detaching {
		m.busy.Go(func() { m.finishDetach(v) })
		return
	}
	var with credentials
	if err == nil {
		with, err = parseSecrets(v.record.Spec, secrets)
	}
	if err == nil {
		err = m.reopen(v, with)
	}
	if err != nil {
		m.publish(func() { v.problem = errors.New(status.Convert(err).Message()) })
		v.log.Warn("the volume is locked", zap.Error(err))
	}
}

// holdUnreplayed covers an adopted function that has lost its host or its state, and so replays nothing.
func (m *Model) holdUnreplayed(d *device) {
	if host, _ := d.status(); host.Attached && host.Failure == "" {
		return
	}
	for _, v := range m.volumesOf(d) {
		if v.backing != nil && v.marker.has(written) {
			v.backing.remote.Hold()
			v.marker.unset(written)
		}
	}
}

// dropLeftovers clears up after a predecessor that died while making or removing a device.
func (m *Model) dropLeftovers() {
	for _, name := range m.parts.Descriptors.Names("") {
		m.parts.Descriptors.Remove(name)
	}
	entries, _ := os.ReadDir(m.config.RunDir)
	for _, entry := range entries {
		if _, absent := m.findDevice(entry.Name()); absent != nil {
			m.removeFolder(entry.Name())
		}
	}
}
