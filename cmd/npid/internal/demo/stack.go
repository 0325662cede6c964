package demo

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"os"
	"path/filepath"

	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/daemon"
	"github.com/npid-project/npid/internal/target"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

const (
	volumeBytes = 256 << 20
	blockBytes  = 4096
)

// stack is what stands behind the drive.
type stack struct {
	dir    string
	target *target.Target
	daemon *daemon.Daemon

	key    [64]byte // the data key, then the tweak key
	device *npidv1.Device
	volume *npidv1.Volume
	kernel string
}

func (s *stack) startTarget() (err error) {
	s.target, err = target.Start(target.Config{Namespaces: []target.Namespace{{Bytes: volumeBytes, BlockBytes: blockBytes}}})
	return err
}

func (s *stack) startDaemon() (err error) {
	parent := os.TempDir()
	if len(parent) > config.MaxSocketPathBytes/2 || !filepath.IsAbs(parent) {
		parent = "/tmp" // the sockets' paths must fit
	}
	if s.dir, err = os.MkdirTemp(parent, "npid-demo-"); err != nil {
		return err
	}
	cfg := config.Default()
	cfg.RunDir, cfg.StateDir = s.dir, filepath.Join(s.dir, "state")
	cfg.Metrics.Listen = "127.0.0.1:0"
	s.daemon, err = daemon.Start(cfg, daemon.Options{Log: zap.NewNop()})
	return err
}

// provision does what an orchestrator would.
func (s *stack) provision(ctx context.Context) error {
	conn, err := grpc.NewClient(s.daemon.GRPCAddress(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer conn.Close()
	client := npidv1.NewControlServiceClient(conn)

	created, err := client.CreateDevice(ctx, &npidv1.CreateDeviceRequest{
		Spec: &npidv1.DeviceSpec{Kind: &npidv1.DeviceSpec_Pcie{Pcie: &npidv1.PcieSpec{}}},
	})
	if err != nil {
		return err
	}
	rand.Read(s.key[:])
	attached, err := client.AttachVolume(ctx, &npidv1.AttachVolumeRequest{
		Device: created.GetDevice().GetName(),
		Volume: &npidv1.VolumeSpec{
			Id:         s.target.Namespaces[0].UUID.String(),
			Connection: &npidv1.Connection{Discovery: []string{s.target.Address()}},
			Encryption: &npidv1.Encryption{Key: &npidv1.Key{Key: hex.EncodeToString(s.key[:32]), Key2: hex.EncodeToString(s.key[32:])}},
		},
	})
	if err != nil {
		return err
	}
	accel, err := client.GetAccel(ctx, &npidv1.GetAccelRequest{})
	s.device, s.volume, s.kernel = created.GetDevice(), attached.GetVolume(), accel.GetAccel().GetKernel()
	return err
}

// close ends whatever has started.
func (s *stack) close() (err error) {
	if s.daemon != nil {
		err = s.daemon.Close()
	}
	if s.target != nil {
		err = errors.Join(err, s.target.Close())
	}
	if s.dir != "" {
		err = errors.Join(err, os.RemoveAll(s.dir))
	}
	return err
}
