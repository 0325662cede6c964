package daemon_test

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/base64"
	"encoding/hex"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/proto"

	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/daemon"
	"github.com/npid-project/npid/internal/daemon/daemontest"
	"github.com/npid-project/npid/internal/dirlock"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	smapb "github.com/npid-project/npid/proto/sma"
)

type logBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (b *logBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *logBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}

func captureLog(r *daemontest.Rig) *logBuffer {
	log := new(logBuffer)
	r.Options.Log = zap.New(zapcore.NewCore(zapcore.NewJSONEncoder(zap.NewProductionEncoderConfig()), zapcore.AddSync(log), zap.DebugLevel))
	return log
}

func TestSocketIsForOwnerAndGroupAndChangesAreLogged(t *testing.T) {
	r := daemontest.New(t, 0)
	log := captureLog(r)
	r.Start().Create(daemontest.Function(7), nil)
	info, err := os.Stat(filepath.Join(r.Config.RunDir, "npid.sock"))
	if must(t, err); info.Mode() != fs.ModeSocket|0o660 {
		t.Errorf("the socket's mode is %v", info.Mode())
	}
	_, err = r.Control.ListDevices(t.Context(), &npidv1.ListDevicesRequest{})
	must(t, err)
	want := fmt.Sprintf(`CreateDevice","from":"uid %d pid %d","request":{"spec":{"pcie":{"physical_id":7}}}`, os.Getuid(), os.Getpid())
	if !strings.Contains(log.String(), want) || strings.Contains(log.String(), "ListDevices") {
		t.Errorf("the log is:\n%s", log)
	}
}

func TestSecondDaemonDisturbsNothing(t *testing.T) {
	r := daemontest.New(t, 0).Start()
	device := r.Create(daemontest.Function(0), nil)
	for name, edit := range map[string]func(*config.Config){
		"state folder": func(c *config.Config) { c.StateDir = r.Config.StateDir },
		"run folder":   func(c *config.Config) { c.RunDir = r.Config.RunDir },
		"in use":       func(c *config.Config) { c.GRPC.Listen = []string{r.Daemon.GRPCAddress()} },
	} {
		second := daemontest.New(t, 0).Config
		edit(second)
		_, err := daemon.Start(second, daemon.Options{})
		if err == nil || !strings.Contains(err.Error(), name) || errors.Is(err, dirlock.ErrHeld) == (name == "in use") {
			t.Errorf("%s: got %v", name, err)
		}
	}
	r.Host(device)
	must(t, call(t, r.Daemon.GRPCAddress(), insecure.NewCredentials()))
}

func call(t *testing.T, address string, security credentials.TransportCredentials) error {
	conn, err := grpc.NewClient(address, grpc.WithTransportCredentials(security))
	must(t, err)
	defer conn.Close()
	_, err = npidv1.NewControlServiceClient(conn).DeleteDevice(t.Context(), &npidv1.DeleteDeviceRequest{Device: "pf9vf9"})
	return err
}

// certificate returns a self-signed certificate for loopback, and its files.
func certificate(t *testing.T, name string) (_ tls.Certificate, certFile, keyFile string) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	must(t, err)
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: name}, NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	must(t, err)
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	must(t, err)
	certFile, keyFile = filepath.Join(t.TempDir(), "crt"), filepath.Join(t.TempDir(), "key")
	must(t, os.WriteFile(certFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}), 0o600))
	must(t, os.WriteFile(keyFile, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER}), 0o600))
	pair, err := tls.LoadX509KeyPair(certFile, keyFile)
	must(t, err)
	return pair, certFile, keyFile
}

func TestMutualTLS(t *testing.T) {
	server, certFile, keyFile := certificate(t, "card")
	trusted, caFile, _ := certificate(t, "orchestrator")
	stranger, _, _ := certificate(t, "orchestrator")
	r := daemontest.New(t, 0)
	log, socket := captureLog(r), "unix:"+filepath.Join(r.Config.RunDir, "local")
	r.Config.GRPC = config.GRPC{Listen: []string{"127.0.0.1:0", socket}, TLS: &config.MutualTLS{CertFile: certFile, KeyFile: keyFile, ClientCAFile: caFile}}
	address := r.Start().Daemon.GRPCAddress()

	roots := x509.NewCertPool()
	roots.AddCert(server.Leaf)
	as := func(certificates ...tls.Certificate) credentials.TransportCredentials {
		return credentials.NewTLS(&tls.Config{RootCAs: roots, Certificates: certificates})
	}
	for name, security := range map[string]credentials.TransportCredentials{
		"plaintext": insecure.NewCredentials(), "no certificate": as(), "another's certificate": as(stranger),
	} {
		if call(t, address, security) == nil {
			t.Errorf("a caller with %s got in", name)
		}
	}
	must(t, call(t, address, as(trusted)))
	must(t, call(t, socket, insecure.NewCredentials()))
	if !strings.Contains(log.String(), `"from":"CN=orchestrator at 127.0.0.1:`) {
		t.Errorf("the log is:\n%s", log)
	}
}

func TestKeysShowNowhere(t *testing.T) {
	r := daemontest.New(t, 2)
	log := captureLog(r)
	r.Start()
	var shown strings.Builder
	see := func(reply proto.Message, err error) error { fmt.Fprintln(&shown, reply, err); return err }

	ctx, volume, other := t.Context(), r.Volume(0), r.Volume(1)
	volume.Connection.Authentication = &npidv1.Authentication{HostSecret: daemontest.HostSecret}
	must(t, see(r.Control.CreateDevice(ctx, &npidv1.CreateDeviceRequest{Spec: daemontest.Function(0), Volume: volume})))
	must(t, see(r.Control.UnlockVolume(ctx, &npidv1.UnlockVolumeRequest{VolumeId: volume.Id, Key: volume.Encryption.Key})))
	attachThroughSMA := func(key string) error {
		return see(r.SMA.AttachVolume(ctx, &smapb.AttachVolumeRequest{DeviceHandle: "nvme:pf0vf0", Volume: &smapb.VolumeParameters{
			VolumeId: r.IDs[0][:],
			Crypto:   &smapb.VolumeCryptoParameters{Key: []byte(key), Key2: []byte(daemontest.Key2), Cipher: smapb.VolumeCryptoParameters_AES_XTS},
		}}))
	}
	must(t, attachThroughSMA(daemontest.Key))

	// The target has neither TLS nor a secret of its own, and neither may be passed over.
	attachOther := func(auth *npidv1.Authentication, tls *npidv1.Tls) error {
		other.Connection.Authentication, other.Connection.Tls = auth, tls
		return see(r.Control.AttachVolume(ctx, &npidv1.AttachVolumeRequest{Device: "pf0vf0", Volume: other}))
	}
	update := func(auth *npidv1.Authentication, tls *npidv1.TlsChange) error {
		return see(r.Control.UpdateVolume(ctx, &npidv1.UpdateVolumeRequest{VolumeId: volume.Id, Authentication: auth, Tls: tls}))
	}
	must(t, update(&npidv1.Authentication{HostSecret: daemontest.ControllerSecret}, nil))
	for i, err := range []error{
		update(nil, &npidv1.TlsChange{Key: daemontest.TLSKey}),
		update(&npidv1.Authentication{HostSecret: daemontest.TLSKey}, nil),
		attachThroughSMA(daemontest.Key + "x"),
		attachOther(nil, &npidv1.Tls{Key: daemontest.TLSKey}),
		attachOther(nil, &npidv1.Tls{Key: daemontest.HostSecret}),
		attachOther(&npidv1.Authentication{HostSecret: daemontest.HostSecret, ControllerSecret: daemontest.ControllerSecret}, nil),
	} {
		if err == nil {
			t.Errorf("bad call %d succeeded", i)
		}
	}
	r.Restart()
	must(t, see(r.Control.ListVolumes(ctx, &npidv1.ListVolumesRequest{})))
	must(t, see(r.Control.GetStatus(ctx, &npidv1.GetStatusRequest{})))
	_, metrics := get(t, r, "/metrics")
	state, err := os.ReadFile(filepath.Join(r.Config.StateDir, "state.db"))
	must(t, err)

	var forms []string
	for _, key := range []string{daemontest.Key, daemontest.Key2} {
		raw, _ := hex.DecodeString(key)
		forms = append(forms, key[:16], string(raw[:8]), base64.StdEncoding.EncodeToString([]byte(key[:12])))
	}
	for _, secret := range []string{daemontest.HostSecret, daemontest.ControllerSecret, daemontest.TLSKey} {
		forms = append(forms, strings.Split(secret, ":")[2][:16])
	}
	for place, text := range map[string]string{"log": log.String(), "replies": shown.String(), "metrics": metrics, "state file": string(state)} {
		if !strings.Contains(text, volume.Id) {
			t.Errorf("the %s should name the volume", place)
		}
		for _, form := range forms {
			if strings.Contains(text, form) {
				t.Errorf("%q is in the %s", form, place)
			}
		}
	}
}
