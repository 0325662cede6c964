package rig

import "testing"

// Switch stops the daemon, and starts a release, or with none this tree, on the same state and run folders.
func (d *Daemon) Switch(t testing.TB, release Release) {
	t.Helper()
	d.stop(t)
	d.install(t, release)
	d.start(t)
	d.awaitService(t)
}
