package api

import (
	"context"
	"errors"

	"github.com/npid-project/npid/accel/xts"
	"github.com/npid-project/npid/internal/control/datapath"
	"github.com/npid-project/npid/internal/control/model"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func (c *control) accel() *npidv1.Accel {
	driver, thresholdBytes := c.model.DataPath().Accel()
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
	switch err := c.model.DataPath().SetAccel(r.Driver, thresholdBytes); {
	case errors.Is(err, datapath.ErrUnknownDriver):
		return nil, model.Invalidf("driver", "%v", err)
	case err != nil:
		return nil, err
	}
	return &npidv1.SetAccelResponse{Accel: c.accel()}, nil
}
