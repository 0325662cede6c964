package model

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/uuid"
	"go.uber.org/zap"

	"github.com/npid-project/npid/bdev/remote"
	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/control/datapath"
	"github.com/npid-project/npid/internal/control/store"
	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/target"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// rig is a model with no face, and a target with two volumes.
type rig struct {
	*Model
	t        *testing.T
	ctx      context.Context
	settings *config.Config
	target   *target.Target
	stop     func()
}

func newRig(t *testing.T) *rig {
	r := &rig{t: t, settings: config.Default(), stop: func() {}}
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	dir, err := os.MkdirTemp("", "npid")
	r.must(err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	r.ctx, r.settings.StateDir, r.settings.RunDir = ctx, filepath.Join(dir, "state"), filepath.Join(dir, "run")
	r.settings.Pollers.Count, r.settings.Volumes.AttachTimeout = 1, time.Minute
	r.target, err = target.Start(target.Config{Namespaces: []target.Namespace{{Bytes: 1 << 20}, {Bytes: 1 << 20}}})
	r.must(err)
	t.Cleanup(func() { r.stop(); r.target.Close() })
	r.restart()
	return r
}

func (r *rig) restart() {
	r.stop()
	stored, state, err := store.Open(r.settings.StateDir, store.Keys{})
	r.must(err)
	path, err := datapath.Start(r.settings.Pollers, r.settings.Accel, zap.NewNop())
	r.must(err)
	fabric := remote.NewFabric(remote.Config{Pollers: path.Pollers, Log: zap.NewNop()})
	r.Model, err = Open(Parts{Config: r.settings, Log: zap.NewNop(), Store: stored, Descriptors: handover.None, DataPath: path, Fabric: fabric}, state)
	r.must(err)
	r.stop = func() {
		r.must(r.Close())
		fabric.Close()
		path.Stop()
		r.must(stored.Close())
	}
}

func (r *rig) must(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

func (r *rig) want(err error, kind Kind, words string) {
	r.t.Helper()
	if err == nil || KindOf(err) != kind || !strings.Contains(err.Error(), words) {
		r.t.Errorf("got %v of kind %d, want %q of kind %d", err, KindOf(err), words, kind)
	}
}

func errorOf[T any](_ T, err error) error { return err }

func (r *rig) id(index int) uuid.UUID { return r.target.Namespaces[index].UUID }

func (r *rig) attachment(index int, nsid uint32) *Attachment {
	wanted, err := r.NewAttachment(&npidv1.VolumeSpec{Id: r.id(index).String(), Connection: &npidv1.Connection{Discovery: []string{r.target.Address()}}})
	r.must(err)
	wanted.NSID = nsid
	return wanted
}

func (r *rig) pcie(nqn, serial string) *DeviceRequest {
	request, err := r.PCIeDevice("pcie", new(npidv1.PcieSpec))
	r.must(err)
	request.NQN, request.Serial = nqn, serial
	return request
}

func (r *rig) host(d *npidv1.Device) *host.Controller {
	controller, err := host.Open(r.ctx, d.Path, host.Options{})
	r.must(err)
	r.t.Cleanup(controller.Abandon)
	return controller
}

func TestCallersIdentityReachesTheHostAndOutlivesARestart(t *testing.T) {
	const nqn, serial = "nqn.2026-01.example:chosen", "CHOSEN-1"
	r := newRig(t)
	r.want(errorOf(r.CreateDevice(r.ctx, r.pcie("chosen", serial), nil)), Invalid, "NQN")
	r.want(errorOf(r.CreateDevice(r.ctx, r.pcie(nqn, strings.Repeat("9", 21)), nil)), Invalid, "serial")
	export, err := TCPDevice("tcp", &npidv1.TcpSpec{Subnqn: nqn + "2", Listeners: []string{"127.0.0.1:0"}})
	r.must(err)
	export.NQN = nqn
	r.want(errorOf(r.CreateDevice(r.ctx, export, nil)), Invalid, "subnqn")

	r.must(errorOf(r.CreateDevice(r.ctx, r.pcie(nqn, serial), r.attachment(0, 7))))
	r.restart()
	r.want(errorOf(r.CreateDevice(r.ctx, r.pcie(nqn+"2", ""), nil)), AlreadyExists, "another NQN")
	r.want(errorOf(r.CreateDevice(r.ctx, r.pcie("", "OTHER"), nil)), AlreadyExists, "serial")
	d, err := r.CreateDevice(r.ctx, r.pcie("", ""), r.attachment(0, 0))
	r.must(err)
	controller := r.host(d)
	namespace, err := controller.Namespace(r.ctx, 7)
	r.must(err)
	if got := controller.Identity(); !strings.HasPrefix(string(got.SN[:]), serial+" ") || !strings.HasPrefix(string(got.SUBNQN[:]), nqn+"\x00") || namespace.UUID != r.id(0) {
		t.Errorf("the host sees %v in %q, %q", namespace.UUID, got.SN, got.SUBNQN)
	}
}

func TestChosenNSIDMustBeFreeAndOutOfQuarantine(t *testing.T) {
	r := newRig(t)
	d, err := r.CreateDevice(r.ctx, r.pcie("", ""), r.attachment(0, 7))
	r.must(err)
	attach := func(index int, nsid uint32) error { return errorOf(r.Attach(r.ctx, d.Name, r.attachment(index, nsid))) }
	r.want(attach(0, 8), AlreadyExists, "with NSID 7")
	r.want(attach(1, 7), AlreadyExists, "has NSID 7")
	if typed, ok := errors.AsType[*Error](attach(1, 65)); !ok || typed.Kind != Invalid || typed.Field != "nsid" {
		t.Errorf("past the highest NSID: %#v", typed)
	}
	r.host(d)
	r.must(r.Detach(r.ctx, r.id(0), ""))
	r.want(attach(1, 7), FailedPrecondition, "may still take NSID 7")
	r.must(attach(0, 7))
	r.must(attach(1, 64))
}
