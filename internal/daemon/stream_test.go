package daemon

import (
	"os"
	"testing"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/control/metrics"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func TestPanicInAStreamFailsOnlyThatStream(t *testing.T) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	dir, err := os.MkdirTemp("", "npid")
	check(err)
	defer os.RemoveAll(dir)
	core, logs := observer.New(zap.ErrorLevel)
	// Without a model, every handler panics.
	d := &Daemon{config: config.Default(), log: zap.New(core), metrics: metrics.New(nil, nil), stopping: make(chan struct{})}
	d.config.RunDir = dir
	serve, err := d.listenGRPC()
	check(err)
	serve()
	defer func() { check(d.stop()) }()
	conn, err := grpc.NewClient(d.GRPCAddress(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	check(err)
	defer conn.Close()
	stream, err := npidv1.NewControlServiceClient(conn).Watch(t.Context(), new(npidv1.WatchRequest))
	check(err)
	if _, err := stream.Recv(); status.Code(err) != codes.Internal || logs.FilterFieldKey("stack").Len() != 1 {
		t.Errorf("got %v, and the log has %v", err, logs.All())
	}
}
