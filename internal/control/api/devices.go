package api

import (
	"cmp"
	"context"

	"github.com/npid-project/npid/internal/control/model"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func (c *control) deviceSpec(spec *npidv1.DeviceSpec) (*model.DeviceRequest, error) {
	switch {
	case spec.GetPcie() != nil:
		return c.model.PCIeDevice("spec.pcie", spec.GetPcie())
	case spec.GetTcp() != nil:
		return model.TCPDevice("spec.tcp", spec.GetTcp())
	case spec.GetVirtioBlk() != nil:
		return c.model.VirtioDevice("spec.virtio_blk", spec.GetVirtioBlk())
	}
	return nil, model.Invalidf("spec", "want pcie, virtio_blk or tcp")
}

func (c *control) CreateDevice(ctx context.Context, r *npidv1.CreateDeviceRequest) (*npidv1.CreateDeviceResponse, error) {
	spec, err := c.deviceSpec(r.Spec)
	var wanted *model.Attachment
	if err == nil && r.Volume != nil {
		wanted, err = c.attachment(ctx, r.Volume)
	}
	if err != nil {
		return nil, err
	}
	spec.NQN, spec.Serial, spec.Labels = cmp.Or(r.Nqn, spec.NQN), r.Serial, r.Labels
	d, err := c.model.CreateDevice(ctx, spec, wanted)
	warnings := model.DeviceWarnings(d.GetSpec())
	if err == nil && wanted != nil {
		warnings = append(warnings, c.model.VolumeWarnings(wanted)...)
	}
	return &npidv1.CreateDeviceResponse{Device: d, Warnings: warnings}, err
}

func (c *control) DeleteDevice(ctx context.Context, r *npidv1.DeleteDeviceRequest) (*npidv1.DeleteDeviceResponse, error) {
	name, err := requireDevice(r.Device)
	if err != nil {
		return nil, err
	}
	return &npidv1.DeleteDeviceResponse{}, c.model.DeleteDevice(ctx, name)
}

func (c *control) GetDevice(_ context.Context, r *npidv1.GetDeviceRequest) (*npidv1.GetDeviceResponse, error) {
	name, err := requireDevice(r.Device)
	if err != nil {
		return nil, err
	}
	d, err := c.model.Device(name)
	return &npidv1.GetDeviceResponse{Device: d}, err
}

func (c *control) ListDevices(context.Context, *npidv1.ListDevicesRequest) (*npidv1.ListDevicesResponse, error) {
	return &npidv1.ListDevicesResponse{Devices: c.model.Devices()}, nil
}
