package restart

import (
	"testing"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	"github.com/npid-project/npid/test/internal/rig"
)

func TestAHundredDriverSwitches(t *testing.T) {
	s := newSite(t, "", 3)
	loads := s.startHosts(t)
	for i := range 100 {
		driver, threshold := [...]string{"lookaside", "inline"}[i%2], uint32(i%4*4096)
		if _, err := s.daemon.Control.SetAccel(rig.Context(t), &npidv1.SetAccelRequest{Driver: &driver, ThresholdBytes: &threshold}); err != nil {
			t.Fatal(err)
		}
		loads[i%len(loads)].AwaitProgress(t)
	}
	for _, load := range loads {
		t.Logf("%+v", load.Finish(t))
	}
}
