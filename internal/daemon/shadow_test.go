package daemon_test

import (
	"testing"

	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/internal/daemon/daemontest"
	"github.com/npid-project/npid/nvme"
)

func TestShadowDoorbellsStayOffForTheDeviceThatAskedForNone(t *testing.T) {
	r := daemontest.New(t, 0)
	r.Options.Store = handover.NewMemory()
	spec := daemontest.Function(0)
	spec.GetPcie().NoShadowDoorbells = true
	without, with := r.Start().Create(spec, nil), r.Create(daemontest.Function(1), nil)
	r.Restart()
	if off, on := r.Host(without).Identity().OACS, r.Host(with).Identity().OACS; off&nvme.OACSDoorbellBuffer != 0 || on&nvme.OACSDoorbellBuffer == 0 {
		t.Errorf("OACS is %#x without them, and %#x with them", off, on)
	}
}
