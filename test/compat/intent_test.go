//go:build compat

package compat

import (
	"testing"

	"github.com/npid-project/npid/test/internal/rig"
)

// The first release keeps write intents in another form, and cannot read this tree's.
func TestRollbackToTheFirstReleaseWaitsOutOldWrites(t *testing.T) {
	first := rig.Releases[0]
	s := newSite(t, first, rig.Options{Release: first, Config: "fabric: {defaults: {fence_time: 1h}}"}, 512)
	id := s.target.VolumeIDs[0]
	s.npictl(t, "device", "create", "pf0vf0")
	s.attach(t, id, "pf0vf0", s.discovered()...)
	for _, step := range []struct {
		what   string
		to     rig.Release
		fenced bool
	}{
		{"an upgrade", "", false},
		{"a rollback", first, true},
		{"an upgrade while that release is waiting", "", true},
	} {
		s.daemon.Switch(t, step.to)
		if fences := s.daemon.Describe(t, id).GetFences(); (fences > 0) != step.fenced {
			t.Errorf("after %s the volume has %d write fences", step.what, fences)
		}
	}
}
