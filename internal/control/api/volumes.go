package api

import (
	"cmp"
	"context"

	"github.com/npid-project/npid/internal/control/model"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func (c *control) attachment(ctx context.Context, spec *npidv1.VolumeSpec) (*model.Attachment, error) {
	spec, err := c.model.ResolveID(ctx, spec)
	if err != nil {
		return nil, err
	}
	wanted, err := c.model.NewAttachment(spec)
	if err != nil {
		return nil, err
	}
	return wanted, wanted.RequireAddress()
}

func (c *control) AttachVolume(ctx context.Context, r *npidv1.AttachVolumeRequest) (*npidv1.AttachVolumeResponse, error) {
	name, nameErr := requireDevice(r.Device)
	wanted, volumeErr := c.attachment(ctx, r.Volume)
	if err := cmp.Or(nameErr, volumeErr); err != nil {
		return nil, err
	}
	wanted.NSID, wanted.Labels, wanted.SecretFiles = r.Nsid, r.Labels, r.SecretFiles
	done, err := c.model.NameReader(ctx, wanted, name)
	if err != nil {
		return nil, err
	}
	defer done()
	v, err := c.model.Attach(ctx, name, wanted)
	return &npidv1.AttachVolumeResponse{Volume: v}, err
}

func (c *control) DetachVolume(ctx context.Context, r *npidv1.DetachVolumeRequest) (*npidv1.DetachVolumeResponse, error) {
	id, err := model.ParseID("volume_id", r.VolumeId)
	if err != nil {
		return nil, err
	}
	return &npidv1.DetachVolumeResponse{}, c.model.Detach(ctx, id, deviceName(r.Device))
}

func (c *control) UnlockVolume(ctx context.Context, r *npidv1.UnlockVolumeRequest) (*npidv1.UnlockVolumeResponse, error) {
	id, err := model.ParseID("volume_id", r.VolumeId)
	if err != nil {
		return nil, err
	}
	if len(r.Passphrase) > 0 {
		v, err := c.model.UnlockLUKS(ctx, id, r.Passphrase)
		return &npidv1.UnlockVolumeResponse{Volume: v}, err
	}
	v, err := c.model.Unlock(ctx, id, r.Key)
	return &npidv1.UnlockVolumeResponse{Volume: v}, err
}

func (c *control) UpdateVolume(ctx context.Context, r *npidv1.UpdateVolumeRequest) (*npidv1.UpdateVolumeResponse, error) {
	id, err := model.ParseID("volume_id", r.VolumeId)
	if err != nil {
		return nil, err
	}
	v, err := c.model.Update(ctx, id, r)
	return &npidv1.UpdateVolumeResponse{Volume: v}, err
}

func (c *control) RescanVolume(ctx context.Context, r *npidv1.RescanVolumeRequest) (*npidv1.RescanVolumeResponse, error) {
	id, err := model.ParseID("volume_id", r.VolumeId)
	if err != nil {
		return nil, err
	}
	v, err := c.model.Rescan(ctx, id)
	return &npidv1.RescanVolumeResponse{Volume: v}, err
}

func (c *control) GetVolume(_ context.Context, r *npidv1.GetVolumeRequest) (*npidv1.GetVolumeResponse, error) {
	id, err := model.ParseID("volume_id", r.VolumeId)
	if err != nil {
		return nil, err
	}
	v, err := c.model.Volume(id)
	return &npidv1.GetVolumeResponse{Volume: v}, err
}

func (c *control) ListVolumes(_ context.Context, r *npidv1.ListVolumesRequest) (*npidv1.ListVolumesResponse, error) {
	volumes, err := c.model.Volumes(deviceName(r.Device))
	return &npidv1.ListVolumesResponse{Volumes: volumes}, err
}
