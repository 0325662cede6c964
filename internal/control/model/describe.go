package model

import (
	"slices"
	"strings"

	"github.com/npid-project/npid/bdev/remote"
	"github.com/npid-project/npid/internal/control/store"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

var (
	volumeStates = map[remote.State]npidv1.VolumeState{
		remote.Connecting: npidv1.VolumeState_VOLUME_STATE_OFFLINE,
		remote.Online:     npidv1.VolumeState_VOLUME_STATE_ONLINE,
		remote.Degraded:   npidv1.VolumeState_VOLUME_STATE_DEGRADED,
		remote.Lost:       npidv1.VolumeState_VOLUME_STATE_LOST,
		remote.Offline:    npidv1.VolumeState_VOLUME_STATE_OFFLINE,
	}
	pathStates = map[remote.PathState]npidv1.PathState{
		remote.PathConnecting: npidv1.PathState_PATH_STATE_CONNECTING,
		remote.PathLive:       npidv1.PathState_PATH_STATE_LIVE,
		remote.PathDown:       npidv1.PathState_PATH_STATE_DOWN,
		remote.PathRefused:    npidv1.PathState_PATH_STATE_DOWN,
	}
)

// textOf is safe to send: a target's words need not be UTF-8, and protobuf's strings must be.
func textOf(err error) string {
	if err == nil {
		return ""
	}
	return strings.ToValidUTF8(err.Error(), "?")
}

func (m *Model) describeDevice(d *device) *npidv1.Device {
	message, _ := m.inspectDevice(d)
	return message
}

func (m *Model) inspectDevice(d *device) (*npidv1.Device, hostStatus) {
	var record store.Device
	m.read(func() { record = d.record })
	host := d.status()
	message := &npidv1.Device{
		Name: d.name, Handle: handleOf(d.name), Spec: record.Spec, Nqn: record.NQN, Serial: record.Serial,
		Path: host.path, Limits: describeLimits(record.Limits), Labels: record.Labels,
		LastError: host.failure, Queues: uint32(host.Queues),
	}
	switch {
	case message.LastError != "":
		message.State = npidv1.DeviceState_DEVICE_STATE_FAILED
	case host.ready:
		message.State = npidv1.DeviceState_DEVICE_STATE_ACTIVE
	case host.attached:
		message.State = npidv1.DeviceState_DEVICE_STATE_CONNECTED
	default:
		message.State = npidv1.DeviceState_DEVICE_STATE_WAITING
	}
	for _, v := range m.volumesOf(d) {
		message.VolumeIds = append(message.VolumeIds, v.id.String())
	}
	return message, host
}

func (m *Model) describeVolume(v *volume) *npidv1.Volume {
	message, _ := m.inspectVolume(v)
	m.describeSecrets(v, message)
	return message
}

func (m *Model) inspectVolume(v *volume) (*npidv1.Volume, remote.Status) {
	var now volume
	m.read(func() { now = *v })
	record, problem := now.record, now.problem
	message := &npidv1.Volume{
		Spec: record.Spec, Device: record.Device, Nsid: record.NSID, Limits: describeLimits(record.Limits),
		Subnqn: strings.ToValidUTF8(record.Remote.SubNQN, "?"), BlockBytes: uint32(record.Remote.BlockBytes), Blocks: record.Remote.Blocks,
		KeyBits: uint32(record.KeyBits), State: npidv1.VolumeState_VOLUME_STATE_LOCKED, LastError: textOf(problem),
	}
	message.Labels = record.Labels
	message.KeyCheck, message.Warnings = record.KeyCheck, now.warnings()
	var fabric remote.Status
	if s := now.stack; s != nil {
		fabric = s.remote.Status()
		message.State, message.LastError = volumeStates[fabric.State], textOf(fabric.Err)
		message.Blocks, message.Fences = s.remote.Info().Blocks, uint32(fabric.Fences)
	}
	if record.Detaching {
		message.State, message.LastError = npidv1.VolumeState_VOLUME_STATE_DETACHING, textOf(problem)
	}
	m.describeOwnership(&now, message)
	describeConversion(&now, message)
	message.Warnings = append(message.Warnings, slowPathWarnings(fabric.Paths)...)
	for _, path := range fabric.Paths {
		message.Paths = append(message.Paths, describePath(path))
	}
	for _, address := range record.Disabled {
		if !slices.ContainsFunc(fabric.Paths, func(path remote.PathStatus) bool { return sameAddress(path.Address, address) }) {
			message.Paths = append(message.Paths, &npidv1.Path{Address: address, State: npidv1.PathState_PATH_STATE_DISABLED})
		}
	}
	for _, service := range fabric.Discovery {
		state := remote.PathLive
		if !service.Connected {
			state = remote.PathConnecting
			if service.Err != nil {
				state = remote.PathDown
			}
		}
		message.Discovery = append(message.Discovery, &npidv1.Path{Address: service.Address, State: pathStates[state], LastError: textOf(service.Err)})
	}
	return message, fabric
}

func describePath(path remote.PathStatus) *npidv1.Path {
	message := &npidv1.Path{
		Address: strings.ToValidUTF8(path.Address, "?"), State: pathStates[path.State],
		LastError: textOf(path.Err), Reconnects: path.Reconnects,
	}
	if path.State == remote.PathLive {
		message.AnaState = path.ANA.String()
		message.Traffic, message.Negotiated = describeTraffic(path.Traffic), describeNegotiated(path.Negotiated)
	}
	if path.Draining {
		message.State = npidv1.PathState_PATH_STATE_DRAINING
	}
	return message
}
