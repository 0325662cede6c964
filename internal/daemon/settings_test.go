package daemon_test

import (
	"bytes"
	"io"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/daemon/daemontest"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

func TestAnotherGroupCanReachTheSocket(t *testing.T) {
	defer syscall.Umask(syscall.Umask(0o022))
	group := os.Getgid()
	if others, _ := os.Getgroups(); os.Geteuid() == 0 {
		group++
	} else if len(others) > 0 {
		group = others[len(others)-1]
	}
	r := daemontest.New(t, 0)
	r.Config.GRPC.Group = strconv.Itoa(group)
	device := r.Start().Create(daemontest.Function(0), nil)
	var socket, runFolder, deviceFolder syscall.Stat_t
	must(t, syscall.Stat(filepath.Join(r.Config.RunDir, "npid.sock"), &socket))
	must(t, syscall.Stat(r.Config.RunDir, &runFolder))
	must(t, syscall.Stat(filepath.Dir(device.Path), &deviceFolder))
	if int(socket.Gid) != group || runFolder.Mode&0o007 != 0o001 || deviceFolder.Mode&0o007 != 0 {
		t.Errorf("the socket has group %d, in a folder of mode %o, and a device's has mode %o", socket.Gid, runFolder.Mode, deviceFolder.Mode)
	}
}

func keyFile(t *testing.T, key string) string {
	path := filepath.Join(t.TempDir(), "key")
	must(t, os.WriteFile(path, []byte(key+"\n"), 0o600))
	return path
}

func attach(t *testing.T, r *daemontest.Rig, volume *npidv1.VolumeSpec) error {
	_, err := r.Control.CreateDevice(t.Context(), &npidv1.CreateDeviceRequest{Spec: daemontest.Function(0), Volume: volume})
	return err
}

func TestConfiguredSecretsReachTheConnection(t *testing.T) {
	r := daemontest.New(t, 1)
	r.Config.Fabric.Defaults.Auth = &config.Auth{
		HostSecretFile: keyFile(t, daemontest.HostSecret), ControllerSecretFile: keyFile(t, daemontest.ControllerSecret),
	}
	if err := attach(t, r.Start(), r.Volume(0)); status.Code(err) != codes.PermissionDenied {
		t.Errorf("a target that proves nothing gave %v", err)
	}
}

func TestConfiguredTLSKeyReachesTheConnection(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer listener.Close()
	hellos := make(chan []byte, 1)
	go func() {
		defer close(hellos)
		conn, err := listener.Accept()
		if listener.Close(); err != nil {
			return
		}
		defer conn.Close()
		var header [5]byte
		_, _ = io.ReadFull(conn, header[:])
		hello := make([]byte, int(header[3])<<8|int(header[4]))
		_, _ = io.ReadFull(conn, hello)
		hellos <- hello
	}()

	r := daemontest.New(t, 1)
	address := listener.Addr().String()
	r.Config.Fabric.HostNQN = "nqn.2026-01.example:card"
	r.Config.Fabric.Targets = []config.Target{{Address: address, Connection: config.Connection{TLS: &config.TLS{KeyFile: keyFile(t, daemontest.TLSKey)}}}}
	volume := r.Volume(0)
	volume.Connection = &npidv1.Connection{Paths: []string{address}, Subnqn: "nqn.2026-01.example:array"}
	err = attach(t, r.Start(), volume)
	listener.Close()
	if hello := <-hellos; !bytes.Contains(hello, []byte("NVMe0R01 nqn.2026-01.example:card nqn.2026-01.example:array")) {
		t.Errorf("the target got %q, and the caller %v", hello, err)
	}
	must(t, attach(t, r, r.Volume(0))) // Other targets do not match the entry.
}
