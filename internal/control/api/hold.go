package api

import (
	"context"

	"github.com/npid-project/npid/internal/control/model"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func (c *control) ReleaseVolume(ctx context.Context, r *npidv1.ReleaseVolumeRequest) (*npidv1.ReleaseVolumeResponse, error) {
	id, err := model.ParseID("volume_id", r.VolumeId)
	if err != nil {
		return nil, err
	}
	v, err := c.model.Release(ctx, id)
	return &npidv1.ReleaseVolumeResponse{Volume: v}, err
}
