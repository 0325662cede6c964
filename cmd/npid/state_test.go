package main

import (
	"bytes"
	"fmt"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/npid-project/npid/internal/daemon/daemontest"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func expectState(t *testing.T, r *daemontest.Rig, line, want string) {
	t.Helper()
	var out bytes.Buffer
	command := newRootCommand()
	command.SetOut(&out)
	command.SetArgs(append([]string{"state", "--state-dir", r.Config.StateDir}, strings.Fields(line)...))
	if got := fmt.Sprint(command.Execute(), " ", strings.Join(strings.Fields(out.String()), " ")); !strings.Contains(got, want) {
		t.Fatalf("npid state %s: got %s, want %s", line, got, want)
	}
}

func awaitOnline(t *testing.T, r *daemontest.Rig) (v *npidv1.Volume) {
	daemontest.Eventually(t, "the volume is online", func() bool {
		reply, err := r.Control.GetVolume(t.Context(), &npidv1.GetVolumeRequest{VolumeId: r.IDs[0].String()})
		daemontest.Must(t, err)
		v = reply.Volume
		return v.State == npidv1.VolumeState_VOLUME_STATE_ONLINE
	})
	return v
}

func TestBackupOfABusyDaemonStartsAnother(t *testing.T) {
	r := daemontest.New(t, 1).Start()
	device := r.Create(daemontest.Function(0), r.Volume(0))
	var changing sync.WaitGroup
	changing.Go(func() {
		for i := range 30 {
			if _, err := r.Control.SetLabels(t.Context(), &npidv1.SetLabelsRequest{Device: device.Name, Labels: map[string]string{"n": fmt.Sprint(i)}}); err != nil {
				t.Error(err)
			}
		}
	})
	defer changing.Wait()
	var backup string
	for range 5 {
		backup = filepath.Join(t.TempDir(), "backup")
		expectState(t, r, "backup "+backup, "(devices: 1, volumes: 1). It has the folder's master key")
	}
	changing.Wait()
	expectState(t, r, "backup "+backup, "file exists")
	expectState(t, r, "backup "+backup+"2 --without-master-key", "no master key")
	r.Stop()
	r.Config.StateDir = backup
	r.Start()
	awaitOnline(t, r) // which takes its key
	if again := r.Create(daemontest.Function(0), nil); again.Serial != device.Serial {
		t.Errorf("the serial number %s became %s", device.Serial, again.Serial)
	}
}

func TestStateIsEditedOnlyWhileStopped(t *testing.T) {
	r := daemontest.New(t, 2).Start()
	first, second := r.IDs[0].String(), r.IDs[1].String()
	r.Create(daemontest.Function(0), r.Volume(0))
	r.Create(daemontest.Function(1), r.Volume(1))
	expectState(t, r, "remove "+second, "make changes with npictl")
	r.Stop()
	expectState(t, r, "list", second+" pf1vf0 1 true false - "+r.Target.Address())
	expectState(t, r, "remove pf1vf0", "has volumes")
	expectState(t, r, "remove pf2vf0", "the state has no")
	expectState(t, r, "remove "+second, "Removed")
	expectState(t, r, "remove pf1vf0", "Removed")
	expectState(t, r, "set-addresses "+first, "give 1 to")
	expectState(t, r, "set-addresses "+first+" --path a/b", "is not host:port")
	expectState(t, r, "set-addresses "+first+" --path "+r.Target.Address(), "Changed")
	r.Start()
	status, err := r.Control.GetStatus(t.Context(), new(npidv1.GetStatusRequest))
	daemontest.Must(t, err)
	if c := awaitOnline(t, r).Spec.Connection; status.Devices != 1 || status.Volumes != 1 || len(c.Paths) != 1 || len(c.Discovery) != 0 {
		t.Errorf("after the edits: %v, %v", status, c)
	}
	expectState(t, r, "list --state-dir "+t.TempDir(), "no such file")
}
