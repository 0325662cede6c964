//go:build compat

package compat

import (
	"bufio"
	"os/exec"
	"strings"
	"testing"

	"github.com/npid-project/npid/test/internal/rig"
)

func TestAReleasesNpictlManagesThisDaemon(t *testing.T) {
	rig.ForEachRelease(t, func(t *testing.T, release rig.Release) {
		s := newSite(t, release, rig.Options{}, 4096)
		id := s.target.VolumeIDs[0]
		words := strings.NewReplacer("VOLUME", id, "TARGET", s.target.Address, "KEY", s.keyFile)
		script := func(steps [][2]string) {
			for _, step := range steps {
				got := s.npictl(t, strings.Fields(words.Replace(step[0]))...)
				if want := words.Replace(step[1]); !strings.Contains(got, want) {
					t.Errorf("npictl %s printed no %q:\n%s", step[0], want, got)
				}
			}
		}
		script([][2]string{
			{"device create pf0vf1", "pf0vf1"},
			{"volume attach VOLUME -d pf0vf1 --discovery TARGET --key-file KEY", "VOLUME"},
			{"device list", "pf0vf1"},
			{"device show pf0vf1", "VOLUME"},
			{"volume list", "online"},
			{"volume show VOLUME", "TARGET"},
			{"qos set VOLUME --read-iops 123", "123"},
			{"qos list", "123"},
			{"accel set lookaside", "lookaside"},
			{"status", "VOLUME"},
			{"stats", "pf0vf1"},
			{"top -n 1 -i 100ms", "pf0vf1"},
		})

		watch := exec.CommandContext(rig.Context(t), release.Program(t, "npictl"), "--address", "unix:"+s.daemon.Socket, "watch")
		events, err := watch.StdoutPipe()
		must(t, err)
		must(t, watch.Start())
		if first, err := bufio.NewReader(events).ReadString('\n'); !strings.Contains(first, "pf0vf1") {
			t.Errorf("npictl watch began with %q (%v)", first, err)
		}
		must(t, watch.Process.Kill())
		_ = watch.Wait()

		script([][2]string{{"volume detach VOLUME", ""}, {"device delete pf0vf1", ""}})
		if left := s.inventory(t)[1:]; len(left) != 0 {
			t.Errorf("there is still %q", left)
		}
	})
}
