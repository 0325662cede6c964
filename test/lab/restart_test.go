//go:build lab

package lab

import (
	"flag"
	"strings"
	"testing"

	"github.com/npid-project/npid/test/internal/rig"
)

var restartRounds = flag.Int("restart-rounds", 1, "how often TestRestartsUnderLinux restarts, kills and replaces the daemon")

// TestRestartsUnderLinux takes the daemon from under fio, and Linux must not notice.
func TestRestartsUnderLinux(t *testing.T) {
	b := newBench(t, rig.Options{Pollers: 2, Supervised: true})
	stop := b.host.startLoad(t, b.disk)
	for range *restartRounds {
		for _, replace := range []func(testing.TB){b.daemon.Restart, b.daemon.Crash, b.daemon.Upgrade, b.daemon.Restart, b.daemon.Crash} {
			replace(t)
			b.host.awaitWrites(t, b.disk)
		}
	}
	stop()
	if log := b.host.run(t, "dmesg"); strings.Contains(log, "resetting controller") {
		t.Errorf("Linux reset the controller:\n%s", log)
	}
}
