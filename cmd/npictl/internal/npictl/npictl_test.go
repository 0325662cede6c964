package npictl

import (
	"bufio"
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/host/workload"
)

const fabricKeyBody = "VRLbtnN9AQb2WXW3c9+wEf/DRLz0QuLdbYvEhwtdWwNf9LrZ"

func TestLifeOfAVolume(t *testing.T) {
	r := newRig(t)
	r.expect("status", 0, "No devices yet")
	r.provision()
	r.provision() // repeating is safe
	r.expect("volume attach $V2 -d pf0vf1 --path $TARGET --subnqn $NQN --read-only --multipath round-robin", 0, "namespace 2", "unencrypted, read-only")
	r.await("status", 0, "pf0vf1 waiting for a host", "├─ ns 1 $V1 online", "└─ ns 2 $V2", "└─ $TARGET live", "Nothing is wrong")
	r.expect("device list", 0, "pf0vf1 vfio-user waiting 0 2 $DIR/pf0vf1/cntrl")
	r.expect("device show pf0vf1", 0, "Volume: $V1", "Volume: $V2")
	r.expect("volume list", 0, "$V1 pf0vf1 1 online 8 MiB AES-128-XTS 2/2")
	r.expect("volume show $V2", 0, "Multipath: round-robin", "Subsystem: $NQN", "Access: read-only")

	r.expect("volume show "+r.expand("$V1")[:8], 0, "Volume: $V1")
	r.expect("device delete pf0vf1", exitFailed, "npictl volume detach")
	r.expect("volume detach $V1", 0, "Detached $V1 from pf0vf1")
	r.expect("volume detach $V1", 0, "is not attached")
	r.expect("volume detach $V2", 0)
	r.expect("device delete pf0vf1", 0, "Deleted")
	r.expect("device delete pf0vf1", 0, "no device pf0vf1")
}

func TestDeviceKinds(t *testing.T) {
	r := newRig(t)
	r.expect("device create pf2vf0 --transport window --max-queues 3", 0, "pf2vf0", "(window)")
	r.expect("device show pf2vf0", 0, "Most queues: 3")
	r.expect("device create nqn.2026-01.test:vm --listen 127.0.0.1:0 --allow-host nqn.2026-01.test:a", 0, "nvme-tcp")
	r.expect("device show nqn.2026-01.test:vm", 0, "Hosts: nqn.2026-01.test:a")
}

func TestStatusSaysWhatIsWrong(t *testing.T) {
	r := newRig(t)
	r.provision()
	r.must(r.target.Close())
	r.await("status", exitProblems, "$V1 offline", "$TARGET down", "problem")
	r.expect("volume attach $V2 -d pf0vf1 --discovery $TARGET", exitFailed, "Check that the target is running")
}

func TestLockedVolume(t *testing.T) {
	r := newRig(t)
	r.expect("volume new-key $DIR/new.key", 0, "AES-256-XTS")
	r.expect("volume new-key $DIR/new.key", exitFailed, "already exists")
	path := filepath.Join(r.dir, "new.key")
	if info, err := os.Stat(path); err != nil || info.Mode() != 0o600 {
		t.Fatalf("the key file: %v, %v", info, err)
	}
	r.expect("device create pf0vf0", 0)
	r.expect("volume attach $V1 -d pf0vf0 --discovery $TARGET --key-file $DIR/new.key --key-storage none", 0)
	r.must(r.daemon.Close())
	r.start()
	r.expect("status", exitProblems, "locked", "npictl volume unlock")
	r.expect("volume unlock $V1 --key-file $DIR/key", exitFailed, "key")
	key, err := os.ReadFile(path)
	r.must(err)
	r.stdin = string(key)
	r.expect("volume unlock $V1 --key-file -", 0, "Unlocked")
	r.await("status", 0, "online")
}

func TestLimitsAndAccel(t *testing.T) {
	r := newRig(t)
	r.provision()
	r.expect("qos set pf0vf1 --total-iops 20k --write-bandwidth 200MiB", 0, "total 20k IOPS, write 200 MiB/s")
	r.expect("qos set $V1 --read-iops 1500", 0, "read 1.5k IOPS")
	r.expect("qos set pf0vf1 --total-iops none", 0, "pf0vf1: write 200 MiB/s.")
	r.expect("qos list", 0, "pf0vf1 (shared) - - - - 200 MiB/s -", "pf0vf1 $V1 1.5k - - - - -")
	r.expect("qos clear $V1", 0, "none")
	r.expect("accel set lookaside --threshold 32K", 0, "Driver: lookaside", "32 KiB")
	r.expect("accel show", 0, "Driver: lookaside")
	r.expect("accel set warp", exitFailed, "inline")
}

func TestTopAndStatsUnderLoad(t *testing.T) {
	r := newRig(t)
	r.provision()
	drive, err := host.Open(t.Context(), filepath.Join(r.dir, "pf0vf1"), host.Options{})
	r.must(err)
	ctx, stop := context.WithCancel(t.Context())
	done := make(chan error)
	go func() {
		_, err := workload.Perf(ctx, drive, workload.PerfOptions{Depth: 2})
		done <- err
	}()
	defer func() {
		stop()
		r.must(<-done)
		r.must(drive.Close(t.Context()))
	}()
	var got rates
	for deadline := time.Now().Add(time.Minute); len(got.Volumes) == 0 || got.Volumes[0].Read.IOPS == 0; {
		if r.decode("top -i 50ms -n 1", &got); time.Now().After(deadline) {
			t.Fatal("top saw no reads")
		}
	}
	if read := got.Volumes[0].Read; read.BytesPerSecond != 4096*read.IOPS || read.MeanLatency <= 0 {
		t.Errorf("%+v", read)
	}
	r.expect("top pf0vf1 -i 50ms -n 2", 0, "1 volume", "READ/S", " pf0vf1 ")
	r.expect("stats $V1", 0, "$V1 pf0vf1")
	r.await("status", 0, "active, 1 queue")
}

func TestJSON(t *testing.T) {
	r := newRig(t)
	r.provision()
	var status struct {
		Daemon  struct{ Hostnqn string }
		Devices []struct{ Path string }
		Volumes []struct {
			Bits int `json:"key_bits"`
		}
	}
	r.decode("status", &status)
	if status.Daemon.Hostnqn == "" || status.Devices[0].Path != r.expand("$DIR/pf0vf1/cntrl") || status.Volumes[0].Bits != 128 {
		t.Errorf("%+v", status)
	}
	for _, line := range []string{
		"device list", "device show pf0vf1", "volume list", "volume show $V1", "qos list", "qos clear pf0vf1",
		"accel show", "stats", "volume new-key $DIR/new.key", "volume detach $V1", "device delete pf0vf1",
	} {
		r.decode(line, new(any))
	}
}

func TestWatch(t *testing.T) {
	r := newRig(t)
	r.provision()
	ctx, stop := context.WithTimeout(t.Context(), time.Minute)
	defer stop()
	from, to := io.Pipe()
	code := make(chan int, 1)
	go func() {
		code <- Run(ctx, r.args("watch"), nil, to, to)
		to.Close()
	}()
	lines := bufio.NewScanner(from)
	await := func(want string) {
		for lines.Scan() {
			if strings.Contains(lines.Text(), r.expand(want)) {
				return
			}
		}
		t.Fatalf("no line with %q", want)
	}
	await("volume $V1 on pf0vf1")
	r.expect("volume detach $V1", 0)
	await("volume $V1: detached")
	stop()
	if _, _ = io.Copy(io.Discard, from); <-code != 0 {
		t.Error("an interrupt is not a failure")
	}
}

func TestCompletion(t *testing.T) {
	r := newRig(t)
	r.provision()
	r.expect("__complete device show p", 0, "pf0vf1\n")
	r.expect("__complete volume attach --device p", 0, "pf0vf1\n")
	r.expect("__complete volume detach "+r.expand("$V1")[:4], 0, "$V1\ton pf0vf1")
	r.expect("__complete volume attach --layout s", 0, "spdk-software")
}

func TestErrorsSayWhatToDo(t *testing.T) {
	r := newRig(t)
	r.expect("device create pf0vf0", 0)
	r.write("secret", "DHHC-1:00:"+fabricKeyBody+":\n")
	r.stdin = keyHex
	const attach = "volume attach $V1 -d pf0vf0 --discovery $TARGET "
	for line, want := range map[string]string{
		"stauts":                                 "Did you mean",
		"device craete pf0vf0 --max-queues 2":    "npictl device create",
		"device create":                          "such as pf0vf0",
		"device create disk1":                    "neither a function",
		"device create pf0vf0 --listen x":        "for subsystems",
		"device create pf0vf0 --transport x":     "vfio-user, window",
		"volume attach $V1 -d pf0vf0":            "--discovery",
		"volume attach $V1 -d pf0vf0 --path x":   "--subnqn",
		"qos set pf0vf0":                         "at least one limit",
		"qos set pf0vf0 --read-iops lots":        "such as 500",
		attach + "--layout plain64":              "need --key-file",
		attach + "--key-file=":                   "is empty",
		attach + "--key-file " + keyHex:          "not the key",
		attach + keyHex:                          "[redacted]",
		attach + "--key-file - --tls-key-file -": "only one key",
		attach + "--host-secret-file DHHC-1:00:" + fabricKeyBody + ":": "not the key",
	} {
		r.expect(line, exitUsage, want, "--help")
	}
	for line, want := range map[string]string{
		"volume detach abcd":                              "npictl volume list",
		"device show pf9vf9":                              "npictl status",
		"volume attach $V1 -d pf9vf9 --discovery $TARGET": "npictl status",
		attach + "--key-file $DIR/secret":                 "npictl volume new-key",
		attach + "--tls-key-file $DIR/secret":             "nvme gen-tls-key",
	} {
		r.expect(line, exitFailed, want)
	}
	r.address = r.expand("unix:$DIR/absent.sock")
	for _, line := range []string{"status", "watch"} {
		r.expect(line, exitFailed, "cannot reach npid at unix:$DIR/absent.sock", "npid serve")
	}
}

func TestFabricKeysReachTheDaemon(t *testing.T) {
	r := newRig(t)
	r.expect("device create pf0vf0", 0)
	r.stdin = "\ufeff# for the array\r\nDHHC-1:00:" + fabricKeyBody + ":\r\n"
	r.expect("volume attach $V1 -d pf0vf0 --discovery $TARGET --host-secret-file -", 0)
	r.expect("volume show $V1", 0, "none (a secret is set, but the target did not ask for authentication)")
	r.stdin = "NVMeTLSkey-1:01:" + fabricKeyBody + ":"
	r.expect("volume attach $V2 -d pf0vf0 --discovery $TARGET --tls-key-file - --timeout 30s", exitFailed, "TLS")
}

// certify writes a self-signed certificate and its key.
func (r *rig) certify(name string) (certFile, keyFile string) {
	public, private, err := ed25519.GenerateKey(nil)
	r.must(err)
	template := &x509.Certificate{DNSNames: []string{name}, NotAfter: time.Now().Add(time.Hour)}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	r.must(err)
	key, err := x509.MarshalPKCS8PrivateKey(private)
	r.must(err)
	return r.write(name+".crt", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}))),
		r.write(name+".key", string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})))
}

func TestMutualTLS(t *testing.T) {
	r := newRig(t, func(r *rig) {
		r.config.GRPC.Listen = []string{"127.0.0.1:0"}
		r.config.GRPC.TLS = &config.MutualTLS{}
		r.config.GRPC.TLS.CertFile, r.config.GRPC.TLS.KeyFile = r.certify("ipu")
		r.config.GRPC.TLS.ClientCAFile, _ = r.certify("operator")
	})
	r.certify("stranger")
	const as = "status --ca $DIR/ipu.crt --server-name ipu "
	r.expect(as+"--cert $DIR/operator.crt --cert-key $DIR/operator.key", 0, "Host NQN")
	r.expect(as+"--cert $DIR/stranger.crt --cert-key $DIR/stranger.key", exitFailed, "trusts --cert")
	r.expect(as+"--cert $DIR/operator.crt --cert-key $DIR/operator.key --server-name other", exitFailed, "--server-name")
	r.expect(as, exitUsage, "--cert-key")
	r.expect("status", exitFailed, "mutual TLS")
}
