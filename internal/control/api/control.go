// Package api is the npid.v1 face on the model, and turns the model's errors
// into gRPC's codes for every face.
package api

import (
	"cmp"
	"context"
	"sync/atomic"

	"github.com/google/uuid"
	"google.golang.org/grpc"

	"github.com/npid-project/npid/internal/control/model"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// control is the npid.v1 service.
type control struct {
	npidv1.UnimplementedControlServiceServer
	model    *model.Model
	watchers atomic.Int32
}

// Register adds the npid.v1 service to a server.
func Register(server grpc.ServiceRegistrar, m *model.Model) {
	npidv1.RegisterControlServiceServer(WithCodes(server, nil), &control{model: m})
}

// deviceName takes a name or a handle.
func deviceName(text string) string {
	if name, err := model.ParseHandle("", text); err == nil {
		return name
	}
	return text
}

func requireDevice(text string) (string, error) {
	if text == "" {
		return "", model.Invalidf("device", "is missing")
	}
	return deviceName(text), nil
}

func optionalID(text string) (uuid.UUID, error) {
	if text == "" {
		return uuid.Nil, nil
	}
	return model.ParseID("volume_id", text)
}

func (c *control) GetStatus(context.Context, *npidv1.GetStatusRequest) (*npidv1.GetStatusResponse, error) {
	status := c.model.Status()
	status.Accel = c.accel()
	return status, nil
}

func (c *control) SetLimits(ctx context.Context, r *npidv1.SetLimitsRequest) (*npidv1.SetLimitsResponse, error) {
	id, err := optionalID(r.VolumeId)
	if err == nil && id == uuid.Nil {
		_, err = requireDevice(r.Device)
	}
	if err != nil {
		return nil, err
	}
	limits, err := c.model.SetLimits(ctx, deviceName(r.Device), id, cmp.Or(r.Limits, new(npidv1.Limits)))
	return &npidv1.SetLimitsResponse{Limits: limits, Warnings: c.model.LimitWarnings(deviceName(r.Device), id, limits)}, err
}
