package sma

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/google/uuid"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/npid-project/npid/accel/xts"
	"github.com/npid-project/npid/internal/control/datapath"
	"github.com/npid-project/npid/internal/control/store"
	"github.com/npid-project/npid/internal/version"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// control is the npid.v1 service.
type control struct {
	npidv1.UnimplementedControlServiceServer
	model    *Model
	watchers atomic.Int32
}

// deviceName takes a name or a handle.
func deviceName(text string) string {
	if name, err := parseHandle("", text); err == nil {
		return name
	}
	return text
}

func requireDevice(text string) (string, error) {
	if text == "" {
		return "", invalid("device", "is missing")
	}
	return deviceName(text), nil
}

func optionalID(text string) (uuid.UUID, error) {
	if text == "" {
		return uuid.Nil, nil
	}
	return parseID("volume_id", text)
}

// selectDevices returns the named device, or all if there is no name.
func (c *control) selectDevices(text string) ([]*device, error) {
	if text == "" {
		return c.model.allDevices(), nil
	}
	d, err := c.model.findDevice(deviceName(text))
	return []*device{d}, err
}

func (c *control) GetStatus(context.Context, *npidv1.GetStatusRequest) (*npidv1.GetStatusResponse, error) {
	m := c.model
	devices, volumes := m.describeAll()
	return &npidv1.GetStatusResponse{
		Version: version.String(), Uptime: durationpb.New(time.Since(m.started)), Hostnqn: m.hostNQN,
		Pollers: uint32(len(m.parts.DataPath.Pollers)), Accel: c.accel(),
		Devices: uint32(len(devices)), MaxDevices: uint32(m.deviceQuota.limit),
		Volumes: uint32(len(volumes)), MaxVolumes: uint32(m.volumeQuota.limit),
		Problems: problems(devices, volumes),
	}, nil
}

func (c *control) deviceSpec(spec *npidv1.DeviceSpec) (*npidv1.DeviceSpec, error) {
	switch {
	case spec.GetPcie() != nil:
		return c.model.pcieSpec("spec.pcie", spec.GetPcie())
	case spec.GetTcp() != nil:
		return tcpSpec("spec.tcp", spec.GetTcp())
	}
	return nil, invalid("spec", "want pcie or tcp")
}

func (c *control) attachment(spec *npidv1.VolumeSpec) (*attachment, error) {
	wanted, err := c.model.newAttachment(spec)
	if err != nil {
		return nil, err
	}
	if connection := wanted.spec.Connection; len(connection.Discovery)+len(connection.Paths) == 0 {
		return nil, invalid(connectionField, "needs discovery or paths")
	}
	return wanted, nil
}

func (c *control) CreateDevice(ctx context.Context, r *npidv1.CreateDeviceRequest) (*npidv1.CreateDeviceResponse, error) {
	spec, err := c.deviceSpec(r.Spec)
	var wanted *attachment
	if err == nil && r.Volume != nil {
		wanted, err = c.attachment(r.Volume)
	}
	if err != nil {
		return nil, err
	}
	d, err := c.model.createDevice(ctx, spec, wanted)
	if err != nil {
		return nil, err
	}
	return &npidv1.CreateDeviceResponse{Device: c.model.describeDevice(d)}, nil
}

func (c *control) DeleteDevice(ctx context.Context, r *npidv1.DeleteDeviceRequest) (*npidv1.DeleteDeviceResponse, error) {
	name, err := requireDevice(r.Device)
	if err != nil {
		return nil, err
	}
	return &npidv1.DeleteDeviceResponse{}, c.model.deleteDevice(ctx, name)
}

func (c *control) GetDevice(_ context.Context, r *npidv1.GetDeviceRequest) (*npidv1.GetDeviceResponse, error) {
	name, err := requireDevice(r.Device)
	if err != nil {
		return nil, err
	}
	d, err := c.model.findDevice(name)
	if err != nil {
		return nil, err
	}
	return &npidv1.GetDeviceResponse{Device: c.model.describeDevice(d)}, nil
}

func (c *control) ListDevices(context.Context, *npidv1.ListDevicesRequest) (*npidv1.ListDevicesResponse, error) {
	response := new(npidv1.ListDevicesResponse)
	for _, d := range c.model.allDevices() {
		response.Devices = append(response.Devices, c.model.describeDevice(d))
	}
	return response, nil
}

func (c *control) AttachVolume(ctx context.Context, r *npidv1.AttachVolumeRequest) (*npidv1.AttachVolumeResponse, error) {
	name, nameErr := requireDevice(r.Device)
	wanted, volumeErr := c.attachment(r.Volume)
	if err := cmp.Or(nameErr, volumeErr); err != nil {
		return nil, err
	}
	v, err := c.model.attach(ctx, name, wanted)
	if err != nil {
		return nil, err
	}
	return &npidv1.AttachVolumeResponse{Volume: c.model.describeVolume(v)}, nil
}

func (c *control) DetachVolume(ctx context.Context, r *npidv1.DetachVolumeRequest) (*npidv1.DetachVolumeResponse, error) {
	id, err := parseID("volume_id", r.VolumeId)
	if err != nil {
		return nil, err
	}
	return &npidv1.DetachVolumeResponse{}, c.model.detach(ctx, id, deviceName(r.Device))
}

func (c *control) UnlockVolume(ctx context.Context, r *npidv1.UnlockVolumeRequest) (*npidv1.UnlockVolumeResponse, error) {
	id, err := parseID("volume_id", r.VolumeId)
	if err != nil {
		return nil, err
	}
	v, err := c.model.unlockVolume(ctx, id, store.Secrets{Key: r.Key.GetKey(), Key2: r.Key.GetKey2()})
	if err != nil {
		return nil, err
	}
	return &npidv1.UnlockVolumeResponse{Volume: c.model.describeVolume(v)}, nil
}

func (c *control) GetVolume(_ context.Context, r *npidv1.GetVolumeRequest) (*npidv1.GetVolumeResponse, error) {
	id, err := parseID("volume_id", r.VolumeId)
	if err != nil {
		return nil, err
	}
	v, err := c.model.findVolume(id)
	if err != nil {
		return nil, err
	}
	return &npidv1.GetVolumeResponse{Volume: c.model.describeVolume(v)}, nil
}

func (c *control) ListVolumes(_ context.Context, r *npidv1.ListVolumesRequest) (*npidv1.ListVolumesResponse, error) {
	devices, err := c.selectDevices(r.Device)
	if err != nil {
		return nil, err
	}
	response := new(npidv1.ListVolumesResponse)
	for _, d := range devices {
		for _, v := range c.model.volumesOf(d) {
			response.Volumes = append(response.Volumes, c.model.describeVolume(v))
		}
	}
	return response, nil
}

func (c *control) SetLimits(ctx context.Context, r *npidv1.SetLimitsRequest) (*npidv1.SetLimitsResponse, error) {
	id, err := optionalID(r.VolumeId)
	if err == nil && id == uuid.Nil {
		_, err = requireDevice(r.Device)
	}
	if err != nil {
		return nil, err
	}
	limits, err := c.model.setLimits(ctx, deviceName(r.Device), id, cmp.Or(r.Limits, new(npidv1.Limits)))
	return &npidv1.SetLimitsResponse{Limits: describeLimits(limits)}, err
}

func (c *control) accel() *npidv1.Accel {
	driver, thresholdBytes := c.model.parts.DataPath.Accel()
	return &npidv1.Accel{Driver: driver, ThresholdBytes: uint32(thresholdBytes), Kernel: xts.Implementation()}
}

func (c *control) GetAccel(context.Context, *npidv1.GetAccelRequest) (*npidv1.GetAccelResponse, error) {
	return &npidv1.GetAccelResponse{Accel: c.accel()}, nil
}

func (c *control) SetAccel(_ context.Context, r *npidv1.SetAccelRequest) (*npidv1.SetAccelResponse, error) {
	var thresholdBytes *int
	if r.ThresholdBytes != nil {
		thresholdBytes = new(int(*r.ThresholdBytes))
	}
	switch err := c.model.parts.DataPath.SetAccel(r.Driver, thresholdBytes); {
	case errors.Is(err, datapath.ErrUnknownDriver):
		return nil, invalid("driver", "%v", err)
	case err != nil:
		return nil, status.Error(codes.Internal, err.Error())
	}
	return &npidv1.SetAccelResponse{Accel: c.accel()}, nil
}
