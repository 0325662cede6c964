package api

import (
	"cmp"
	"context"

	"github.com/npid-project/npid/internal/control/model"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func (c *control) Discover(ctx context.Context, r *npidv1.DiscoverRequest) (*npidv1.DiscoverResponse, error) {
	subsystems, err := c.model.Discover(ctx, r.Connection)
	return &npidv1.DiscoverResponse{Subsystems: subsystems}, err
}

func (c *control) CheckDevice(_ context.Context, r *npidv1.CheckDeviceRequest) (*npidv1.CheckDeviceResponse, error) {
	request, err := c.deviceSpec(r.Spec)
	if err != nil {
		return nil, err
	}
	request.NQN, request.Serial, request.Labels = cmp.Or(r.Nqn, request.NQN), r.Serial, r.Labels
	return model.CheckDevice(request)
}

func (c *control) CheckVolume(ctx context.Context, r *npidv1.CheckVolumeRequest) (*npidv1.CheckVolumeResponse, error) {
	return c.model.CheckVolume(ctx, r.Volume, r.Labels)
}

func (c *control) SetLabels(ctx context.Context, r *npidv1.SetLabelsRequest) (*npidv1.SetLabelsResponse, error) {
	id, err := optionalID(r.VolumeId)
	reply := new(npidv1.SetLabelsResponse)
	switch {
	case err != nil:
	case (r.Device == "") == (r.VolumeId == ""):
		err = model.Invalidf("device", "give either it or volume_id")
	case r.Device != "":
		reply.Labels, err = c.model.LabelDevice(ctx, deviceName(r.Device), r.Labels, r.Remove)
	default:
		reply.Labels, err = c.model.LabelVolume(ctx, id, r.Labels, r.Remove)
	}
	return reply, err
}

func (c *control) SetSecretFiles(ctx context.Context, r *npidv1.SetSecretFilesRequest) (*npidv1.SetSecretFilesResponse, error) {
	id, err := model.ParseID("volume_id", r.VolumeId)
	if err != nil {
		return nil, err
	}
	return &npidv1.SetSecretFilesResponse{}, c.model.NoteSecretFiles(ctx, id, r.SecretFiles)
}

func (c *control) ListOrigins(context.Context, *npidv1.ListOriginsRequest) (*npidv1.ListOriginsResponse, error) {
	reply := &npidv1.ListOriginsResponse{Origins: map[string]string{}}
	devices, volumes := c.model.Origins()
	for origin, name := range devices {
		reply.Origins[name] = origin
	}
	for origin, id := range volumes {
		reply.Origins[id.String()] = origin
	}
	return reply, nil
}
