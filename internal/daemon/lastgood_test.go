package daemon_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/control/store"
	"github.com/npid-project/npid/internal/daemon"
	"github.com/npid-project/npid/internal/daemon/daemontest"
	"github.com/npid-project/npid/internal/host/workload"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func problemsOf(t *testing.T, r *daemontest.Rig) string {
	status, err := r.Control.GetStatus(t.Context(), &npidv1.GetStatusRequest{})
	must(t, err)
	return strings.Join(status.Problems, "\n")
}

// The first release leaves no last good configuration, so its hosts and keys must wait for the mend.
func TestHostAndHeldKeyWaitForTheRightState(t *testing.T) {
	forEachTransport(t, func(t *testing.T, spec *npidv1.DeviceSpec) {
		r := daemontest.New(t, 1)
		r.Options.Store, r.Config.Keys.Storage = handover.NewMemory(), config.StorageNone
		controller := r.Host(r.Start().Create(spec, r.Volume(0)))
		verifier := workload.NewVerifier(workload.VerifyOptions{Seed: 3, Commands: 50, Range: workload.Range{Length: 1 << 20}})
		must(t, verifier.Run(t.Context(), controller))
		r.Stop()
		r.Options.Store.Remove("daemon.settings")
		r.Options.Store.Remove("daemon.state")

		right := r.Config.StateDir
		r.Config.StateDir += "-mistyped"
		next, err := r.Options.Store.(*handover.Memory).Successor()
		must(t, err)
		r.Options.Store = next
		if _, err := daemon.Start(r.Config, r.Options); err == nil || !store.IsUnused(r.Config.StateDir) {
			t.Fatalf("a start on a new state folder gave %v", err)
		}

		other, _, err := store.Open(r.Config.StateDir, store.Keys{})
		must(t, err)
		must(t, other.Close())
		r.Restart()
		if problems := problemsOf(t, r); !strings.Contains(problems, "pf0vf0") || !strings.Contains(problems, r.IDs[0].String()) {
			t.Errorf("on another state, the status lists %q", problems)
		}

		r.Config.StateDir = right
		r.Restart()
		must(t, verifier.Check(t.Context(), controller))
	})
}

func TestStateFromAnOlderBackupIsNotTakenForTheLatest(t *testing.T) {
	r := daemontest.New(t, 1)
	r.Options.Store = handover.NewMemory()
	r.Start().Create(daemontest.Function(1), nil)
	path := filepath.Join(r.Config.StateDir, store.FileName)
	backup, err := os.ReadFile(path)
	must(t, err)
	controller := r.Host(r.Create(daemontest.Function(0), r.Volume(0)))
	r.Stop()
	must(t, os.WriteFile(path, backup, 0o600))
	r.Restart()
	if problems := problemsOf(t, r); !strings.Contains(problems, "older") || strings.Contains(problems, "holds some I/O") {
		t.Errorf("the status lists %q", problems)
	}
	must(t, workload.NewVerifier(workload.VerifyOptions{Commands: 20, Range: workload.Range{Length: 1 << 20}}).Run(t.Context(), controller))
}
