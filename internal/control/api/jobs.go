package api

import (
	"context"

	"github.com/google/uuid"

	"github.com/npid-project/npid/internal/control/model"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// changeVolume makes a change to the volume that a request names.
func changeVolume[R interface{ GetVolumeId() string }](
	ctx context.Context, r R, change func(context.Context, uuid.UUID, R) (*npidv1.Volume, error),
) (*npidv1.Volume, error) {
	id, err := model.ParseID("volume_id", r.GetVolumeId())
	if err != nil {
		return nil, err
	}
	return change(ctx, id, r)
}

func (c *control) AddPassphrase(ctx context.Context, r *npidv1.AddPassphraseRequest) (*npidv1.AddPassphraseResponse, error) {
	v, err := changeVolume(ctx, r, c.model.AddPassphrase)
	return &npidv1.AddPassphraseResponse{Volume: v}, err
}

func (c *control) RemovePassphrase(ctx context.Context, r *npidv1.RemovePassphraseRequest) (*npidv1.RemovePassphraseResponse, error) {
	v, err := changeVolume(ctx, r, c.model.RemovePassphrase)
	return &npidv1.RemovePassphraseResponse{Volume: v}, err
}

func (c *control) RekeyVolume(ctx context.Context, r *npidv1.RekeyVolumeRequest) (*npidv1.RekeyVolumeResponse, error) {
	v, err := changeVolume(ctx, r, c.model.Rekey)
	return &npidv1.RekeyVolumeResponse{Volume: v}, err
}

func (c *control) MoveVolume(ctx context.Context, r *npidv1.MoveVolumeRequest) (*npidv1.MoveVolumeResponse, error) {
	v, err := changeVolume(ctx, r, c.model.Move)
	return &npidv1.MoveVolumeResponse{Volume: v}, err
}

func (c *control) UpdateJob(ctx context.Context, r *npidv1.UpdateJobRequest) (*npidv1.UpdateJobResponse, error) {
	v, err := changeVolume(ctx, r, c.model.UpdateJob)
	return &npidv1.UpdateJobResponse{Volume: v}, err
}

func (c *control) CancelMove(ctx context.Context, r *npidv1.CancelMoveRequest) (*npidv1.CancelMoveResponse, error) {
	v, err := changeVolume(ctx, r, c.model.CancelMove)
	return &npidv1.CancelMoveResponse{Volume: v}, err
}
