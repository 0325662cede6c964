// Package sma serves SPDK's Storage Management Agent API, as a thin face on the daemon's model.
//
// No poller may call into this package. Its Go names serve npid's own daemon,
// and take its internal types: other programs use the services.
package sma

import (
	"cmp"
	"context"
	"math"

	"github.com/google/uuid"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/npid-project/npid/internal/control/api"
	"github.com/npid-project/npid/internal/control/model"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	smapb "github.com/npid-project/npid/proto/sma"
)

// agent is the SMA service. It checks SMA's own fields, so that errors name them, and translates.
type agent struct {
	smapb.UnimplementedStorageManagementAgentServer
	model *model.Model
}

// RegisterAgent adds the SMA service alone to a server.
func (m *Model) RegisterAgent(server grpc.ServiceRegistrar) {
	// To SMA's clients, a target that does not answer is INTERNAL.
	server = api.WithCodes(server, map[model.Kind]codes.Code{model.Unreachable: codes.Internal})
	smapb.RegisterStorageManagementAgentServer(server, &agent{model: m.inner()})
}

func (a *agent) CreateDevice(ctx context.Context, r *smapb.CreateDeviceRequest) (*smapb.CreateDeviceResponse, error) {
	spec, err := a.deviceSpec(r)
	var wanted *model.Attachment
	if err == nil && r.Volume != nil {
		wanted, err = a.attachment(r.Volume)
	}
	if err != nil {
		return nil, err
	}
	d, err := a.model.CreateDevice(ctx, spec, wanted)
	if err != nil {
		return nil, err
	}
	return &smapb.CreateDeviceResponse{Handle: d.Handle}, nil
}

func (a *agent) DeleteDevice(ctx context.Context, r *smapb.DeleteDeviceRequest) (*smapb.DeleteDeviceResponse, error) {
	name, err := model.ParseHandle("handle", r.Handle)
	if err != nil {
		return nil, err
	}
	return &smapb.DeleteDeviceResponse{}, a.model.ReleaseDevice(ctx, name)
}

func (a *agent) AttachVolume(ctx context.Context, r *smapb.AttachVolumeRequest) (*smapb.AttachVolumeResponse, error) {
	wanted, err := a.attachment(r.Volume)
	if err != nil {
		return nil, err
	}
	name, err := model.ParseHandle("device_handle", r.DeviceHandle)
	if err != nil {
		return nil, err
	}
	_, err = a.model.Attach(ctx, name, wanted)
	return &smapb.AttachVolumeResponse{}, err
}

func (a *agent) DetachVolume(ctx context.Context, r *smapb.DetachVolumeRequest) (*smapb.DetachVolumeResponse, error) {
	name, handleErr := model.ParseHandle("device_handle", r.DeviceHandle)
	id, idErr := idFromBytes("volume_id", r.VolumeId)
	if err := cmp.Or(handleErr, idErr); err != nil {
		return nil, err
	}
	return &smapb.DetachVolumeResponse{}, a.model.Detach(ctx, id, name)
}

func (a *agent) SetQos(ctx context.Context, r *smapb.SetQosRequest) (*smapb.SetQosResponse, error) {
	name, err := model.ParseHandle("device_handle", r.DeviceHandle)
	var id uuid.UUID
	if err == nil && len(r.VolumeId) > 0 {
		id, err = idFromBytes("volume_id", r.VolumeId)
	}
	scale := func(field string, value, unit uint64) *uint64 {
		if value == math.MaxUint64 {
			return nil
		}
		if value > math.MaxUint64/unit {
			err = cmp.Or(err, model.Invalidf("maximum."+field, "%d is too large; 0 means no limit", value))
		}
		return new(value * unit)
	}
	const kilo, mebi = 1000, 1 << 20
	change := &npidv1.Limits{
		ReadIops:            scale("rd_iops", r.Maximum.GetRdIops(), kilo),
		WriteIops:           scale("wr_iops", r.Maximum.GetWrIops(), kilo),
		TotalIops:           scale("rw_iops", r.Maximum.GetRwIops(), kilo),
		ReadBytesPerSecond:  scale("rd_bandwidth", r.Maximum.GetRdBandwidth(), mebi),
		WriteBytesPerSecond: scale("wr_bandwidth", r.Maximum.GetWrBandwidth(), mebi),
		TotalBytesPerSecond: scale("rw_bandwidth", r.Maximum.GetRwBandwidth(), mebi),
	}
	if err == nil {
		_, err = a.model.SetLimits(ctx, name, id, change)
	}
	return &smapb.SetQosResponse{}, err
}

func (*agent) GetQosCapabilities(_ context.Context, r *smapb.GetQosCapabilitiesRequest) (*smapb.GetQosCapabilitiesResponse, error) {
	switch r.DeviceType {
	case smapb.DeviceType_DEVICE_TYPE_NVME, smapb.DeviceType_DEVICE_TYPE_VIRTIO_BLK, smapb.DeviceType_DEVICE_TYPE_NVMF_TCP:
		all := &smapb.GetQosCapabilitiesResponse_QosCapabilities{
			RdIops: true, WrIops: true, RwIops: true, RdBandwidth: true, WrBandwidth: true, RwBandwidth: true,
		}
		return &smapb.GetQosCapabilitiesResponse{MaxDeviceCaps: all, MaxVolumeCaps: all}, nil
	}
	return nil, model.Invalidf("device_type", "want DEVICE_TYPE_NVME, DEVICE_TYPE_VIRTIO_BLK or DEVICE_TYPE_NVMF_TCP")
}
