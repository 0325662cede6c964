//go:build compat

package compat

import (
	"strings"
	"testing"

	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/test/internal/rig"
)

// The hosts never reset a controller, so they must notice nothing, whichever way the program changes.
func TestRollbackByRestart(t *testing.T) {
	rig.ForEachRelease(t, func(t *testing.T, release rig.Release) {
		s, drives := provision(t, release)
		for _, d := range drives {
			d.start(t)
		}
		for _, next := range []rig.Release{"", release, ""} {
			s.daemon.Install(t, next, s.daemon.Restart)
			for _, d := range drives {
				d.load.AwaitProgress(t)
			}
		}
		for _, d := range drives {
			d.load.Finish(t)
			d.checkStored(t)
		}
	})
}

// A crash leaves no copy of the state block in format 1, so the hosts must attach again.
func TestRollbackByCrash(t *testing.T) {
	const release = rig.Release("ebb7979")
	s, drives := provision(t, release)
	drives = drives[:2] // one on each transport
	for _, d := range drives {
		d.start(t)
	}
	s.daemon.Upgrade(t)
	s.daemon.Install(t, release, s.daemon.Crash)
	if got := strings.Count(s.daemon.Log(), "it has version 2, and this program knows 1"); got != len(driveSpecs) {
		t.Errorf("the release gave its reason for %d devices", got)
	}
	for _, d := range drives {
		d.visit(t, func(c *host.Controller) { must(t, d.archive.Check(rig.Context(t), c)) })
	}
}
