//go:build system

package daemon_test

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/internal/daemon/daemontest"
	"github.com/npid-project/npid/internal/host/workload"
)

func TestHostOutlivesARestartOnAFailingStateDisk(t *testing.T) {
	for name, c := range map[string]struct {
		fail     func(dir string) error
		inMemory bool
	}{
		"read-only": {func(dir string) error { return unix.Mount("", dir, "", unix.MS_REMOUNT|unix.MS_RDONLY, "") }, true},
		"full": {func(dir string) error {
			if err := os.WriteFile(filepath.Join(dir, "filler"), make([]byte, 1<<20), 0o600); !errors.Is(err, unix.ENOSPC) {
				return errors.Join(errors.New("the disk did not fill"), err)
			}
			return nil
		}, false},
	} {
		t.Run(name, func(t *testing.T) {
			r := daemontest.New(t, 1)
			r.Options.Store = handover.NewMemory()
			dir := r.Config.StateDir
			must(t, os.Mkdir(dir, 0o700))
			must(t, unix.Mount("tmpfs", dir, "tmpfs", 0, "size=1m,mode=0700"))
			defer func() { must(t, unix.Unmount(dir, unix.MNT_DETACH)) }()
			controller := r.Host(r.Start().Create(daemontest.Function(0), r.Volume(0)))
			verifier := workload.NewVerifier(workload.VerifyOptions{Commands: 50, Range: workload.Range{Length: 1 << 20}})
			must(t, verifier.Run(t.Context(), controller))
			r.Stop()
			must(t, c.fail(dir))
			for range 2 {
				r.Restart()
				if problems := problemsOf(t, r); strings.Contains(problems, "in memory") != c.inMemory || strings.Contains(problems, "holds some I/O") {
					t.Errorf("the status lists %q", problems)
				}
				must(t, verifier.Check(t.Context(), controller))
				must(t, verifier.Run(t.Context(), controller))
			}
		})
	}
}
