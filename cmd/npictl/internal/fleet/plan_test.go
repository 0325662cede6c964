package fleet

import (
	"context"
	"testing"

	"google.golang.org/grpc"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// statusOnly is a daemon that a plan for an empty file can ask.
type statusOnly struct{ npidv1.ControlServiceClient }

func (statusOnly) GetStatus(context.Context, *npidv1.GetStatusRequest, ...grpc.CallOption) (*npidv1.GetStatusResponse, error) {
	return new(npidv1.GetStatusResponse), nil
}

func TestAnotherAPIsDevicesAreLeftAlone(t *testing.T) {
	present := Present{
		Devices: []*npidv1.Device{{Name: "pf0vf0"}, {Name: "pf1vf0"}},
		Volumes: map[string][]*npidv1.Volume{"pf0vf0": {{Spec: &npidv1.VolumeSpec{Id: "v"}}}},
		Origins: map[string]string{"pf0vf0": "controller"},
	}
	if devices, warnings := Export(present); len(devices) != 1 || devices[0].Comment != "pf1vf0" || len(warnings) != 1 {
		t.Errorf("exported %v, with %v", devices, warnings)
	}
	plan, err := NewPlan(t.Context(), nil, present, Options{Client: statusOnly{}, Prune: true, Selects: func(map[string]string) bool { return true }})
	if err != nil || len(plan.Steps) != 1 || plan.Steps[0].Text != "delete device pf1vf0" {
		t.Errorf("planned %v, %v", plan.Steps, err)
	}
}
