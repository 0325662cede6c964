package daemon_test

import (
	"bytes"
	"strings"
	"sync/atomic"
	"testing"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/internal/daemon/daemontest"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// buggyStore panics at the first key that it is given.
type buggyStore struct {
	handover.Store
	panicked atomic.Bool
}

func (s *buggyStore) Put(name string, fd int) error {
	if strings.HasPrefix(name, "key.") && !s.panicked.Swap(true) {
		panic("a bug")
	}
	return s.Store.Put(name, fd)
}

func TestPanicInACallFailsOnlyThatCall(t *testing.T) {
	r := daemontest.New(t, 2)
	core, logs := observer.New(zap.WarnLevel)
	r.Options.Log, r.Options.Store = zap.New(core), &buggyStore{Store: handover.None}
	r.Config.Keys.Storage, r.Config.Volumes.Max = "none", 2
	plain := r.Volume(0)
	plain.Encryption = nil
	device := r.Start().Create(daemontest.Function(0), plain)
	disk, err := r.Host(device).OpenDisk(t.Context(), 1)
	daemontest.Must(t, err)

	for _, want := range []codes.Code{codes.Internal, codes.OK} {
		if _, err := r.Control.AttachVolume(t.Context(), &npidv1.AttachVolumeRequest{Device: device.Name, Volume: r.Volume(1)}); status.Code(err) != want {
			t.Errorf("got %v, want %v", err, want)
		}
		daemontest.Must(t, disk.WriteAt(t.Context(), bytes.Repeat([]byte("data"), 1024), 0))
	}
	logged := logs.FilterMessage("a call panicked").All()
	if len(logged) != 1 || !strings.Contains(logged[0].ContextMap()["stack"].(string), "buggyStore") || logs.FilterMessage("change refused").Len() != 1 {
		t.Errorf("the log has %v", logs.All())
	}
}
