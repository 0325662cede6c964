package sma_test

import (
	"testing"

	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/npid-project/npid/bdev/remote"
	"github.com/npid-project/npid/handover"
	"github.com/npid-project/npid/internal/control/datapath"
	"github.com/npid-project/npid/internal/control/store"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	smapb "github.com/npid-project/npid/proto/sma"
	"github.com/npid-project/npid/sma"
)

func TestWrapperServesBothFacesOnAPlainServer(t *testing.T) {
	r := newRig(t, 1)
	stored, state, err := store.Open(r.Config.StateDir, store.Keys{})
	must(t, err)
	defer stored.Close()
	path, err := datapath.Start(r.Config.Pollers, r.Config.Accel, zap.NewNop())
	must(t, err)
	defer path.Stop()
	fabric := remote.NewFabric(remote.Config{Pollers: path.Pollers})
	defer fabric.Close()
	m, err := sma.Open(sma.Parts{Config: r.Config, Log: zap.NewNop(), Store: stored, Descriptors: handover.None, DataPath: path, Fabric: fabric}, state)
	must(t, err)

	server, listener := grpc.NewServer(), listen(t)
	m.Register(server)
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()
	conn, err := grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	must(t, err)
	defer conn.Close()
	r.Control, r.SMA = npidv1.NewControlServiceClient(conn), smapb.NewStorageManagementAgentClient(conn)

	handle := r.create(nvmeDevice(0, 0, r.parameters(0)))
	want(t, r.remove(handle), codes.FailedPrecondition, "still has volume")
	if measured := m.Measure(); len(measured) != 1 || measured[0].Volumes[0].ID != r.volume(0).Spec.Id {
		t.Errorf("measured %v", measured)
	}
	must(t, m.Close())
	want(t, r.remove(handle), codes.Unavailable, "stopping")
}
