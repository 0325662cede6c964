package sma_test

import (
	"bytes"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/internal/daemon/daemontest"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func (r rig) keeper() *handover.Memory { return r.Options.Store.(*handover.Memory) }

// stopForGood is a stop under a keeper: the daemon prepares for a successor, and the keeper then drops everything.
func (r rig) stopForGood() {
	r.Stop()
	r.keeper().Close()
	r.Options.Store = handover.NewMemory()
}

func TestKeyThatIsNotStoredLastsUntilAStop(t *testing.T) {
	r := newRig(t, 1)
	r.Options.Store, r.Config.Keys.Storage = handover.NewMemory(), "none"
	device := r.Start().Create(function(0), r.Volume(0))
	written, read := bytes.Repeat([]byte("kept"), 1024), make([]byte, 4096)
	for range 2 { // with the key from the attach, and then from an unlock
		disk, err := r.Host(device).OpenDisk(t.Context(), 1)
		must(t, err)
		must(t, disk.WriteAt(t.Context(), written, 0))
		for range 2 {
			r.Restart()
			if must(t, disk.ReadAt(t.Context(), read, 0)); !bytes.Equal(read, written) {
				t.Error("the data changed")
			}
		}
		r.stopForGood()
		if r.Start(); r.volume(0).State != locked {
			t.Fatalf("after a stop the volume is %v", r.volume(0))
		}
		must(t, r.unlock(0, daemontest.Key))
	}
	must(t, r.detach(device.Handle, r.parameters(0).VolumeId))
	must(t, r.remove(device.Handle))
	taken := endpoint(listen(t).Addr().String())
	export := tcpDevice(r.parameters(0))
	export.GetNvmfTcp().Trsvcid = taken.Trsvcid
	want(t, r.tryCreate(export), codes.Internal, "in use")
	if left := r.keeper().Len(); left != 2 { // the last good configuration and state
		t.Errorf("%d descriptors are left", left)
	}
}

func TestRunFolderOfAStoppedDaemonHasNoDataAndServesAgain(t *testing.T) {
	for _, transport := range []npidv1.Transport{npidv1.Transport_TRANSPORT_VFIO_USER, npidv1.Transport_TRANSPORT_WINDOW} {
		r := newRig(t, 1)
		r.Options.Store = handover.NewMemory()
		spec := function(0)
		spec.GetPcie().Transport = transport
		device := r.Start().Create(spec, r.Volume(0))
		disk, err := r.Host(device).OpenDisk(t.Context(), 1)
		must(t, err)
		must(t, disk.WriteAt(t.Context(), bytes.Repeat([]byte("plaintxt"), 512), 0))
		r.stopForGood()
		must(t, filepath.WalkDir(r.Config.RunDir, func(path string, entry fs.DirEntry, err error) error {
			if err != nil || !entry.Type().IsRegular() {
				return err
			}
			content, err := os.ReadFile(path)
			if bytes.Contains(content, []byte("plaintxt")) {
				t.Errorf("%s holds the host's data", path)
			}
			return err
		}))
		r.Start()
		r.Host(device)
	}
}

func TestWriteLeftForASuccessorIsWaitedOutAfterAStop(t *testing.T) {
	r := newRig(t, 1)
	r.Options.Store, r.Config.DrainTimeout = handover.NewMemory(), 0
	r.stickWrite()
	r.stopForGood()
	if r.Start(); r.volume(0).Fences == 0 {
		t.Error("the volume is not quiesced")
	}
}

func TestNamespaceIDIsNotReusedAfterARestart(t *testing.T) {
	r := newRig(t, 2)
	r.Options.Store = handover.NewMemory()
	device := r.Start().Create(function(0), r.Volume(0))
	r.Host(device)
	must(t, r.detach(device.Handle, r.parameters(0).VolumeId))
	r.Restart()
	must(t, r.attachSpec(device.Name, r.Volume(1)))
	must(t, r.attachSpec(device.Name, r.Volume(0)))
	if former, other := r.volume(0).Nsid, r.volume(1).Nsid; former != 1 || other != 2 {
		t.Errorf("the former holder of id 1 has %d, and the newcomer %d", former, other)
	}
}
