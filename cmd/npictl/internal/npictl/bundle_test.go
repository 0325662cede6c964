package npictl

import (
	"archive/tar"
	"compress/gzip"
	"encoding/base64"
	"encoding/hex"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func (r *rig) unpack(name string) map[string]string {
	file, err := os.Open(filepath.Join(r.dir, name))
	r.must(err)
	defer file.Close()
	plain, err := gzip.NewReader(file)
	r.must(err)
	files, archive := map[string]string{}, tar.NewReader(plain)
	for header, err := archive.Next(); err != io.EOF; header, err = archive.Next() {
		r.must(err)
		content, err := io.ReadAll(archive)
		r.must(err)
		files[filepath.Base(header.Name)] = string(content)
	}
	return files
}

func TestSupportBundleHoldsNoSecret(t *testing.T) {
	r := newRig(t, func(r *rig) { r.config.Metrics.Listen = "127.0.0.1:0" })
	secret := "DHHC-1:00:" + fabricKeyBody + ":"
	r.write("secret", secret)
	r.expect("device create pf0vf1", 0)
	r.expect("volume attach $V1 -d pf0vf1 --discovery $TARGET --key-file $DIR/key --host-secret-file $DIR/secret", 0)
	r.must(os.Chmod(r.write("journalctl", "#!/bin/sh\necho \"$1 pasted "+keyHex+" and "+secret+"\"\n"), 0o700))
	t.Setenv("PATH", r.dir)
	command := "support-bundle $DIR/b.tar.gz --metrics " + r.daemon.MetricsAddress()
	r.expect(command, 0, "Wrote $DIR/b.tar.gz")
	r.expect(command, exitFailed, "file exists")

	files := r.unpack("b.tar.gz")
	for name, want := range map[string]string{
		"about.txt": "Made by npictl", "status.json": "hostnqn", "devices.json": "pf0vf1", "volumes.json": "$V1", "stats.json": "$V1",
		"metrics.txt": "npid_volume_state{", "log.txt": "--unit=npid pasted [redacted] and [redacted]",
	} {
		if !strings.Contains(files[name], r.expand(want)) {
			t.Errorf("%s lacks %q:\n%s", name, want, files[name])
		}
	}
	raw, err := hex.DecodeString(keyHex)
	r.must(err)
	secrets := []string{fabricKeyBody[:16], keyHex[:32], keyHex[32:]}
	for _, half := range [][]byte{raw[:15], raw[16:31]} {
		secrets = append(secrets, string(half), base64.StdEncoding.EncodeToString(half))
	}
	for name, content := range files {
		for _, secret := range secrets {
			if strings.Contains(content, secret) {
				t.Errorf("%s holds the secret %q", name, secret)
			}
		}
	}
}

func TestSupportBundleOfADaemonThatIsDown(t *testing.T) {
	r := newRig(t, func(r *rig) { r.config.Metrics.Listen = "127.0.0.1:0" })
	metrics := r.daemon.MetricsAddress()
	r.must(r.daemon.Close())
	r.write("log", "its last words\n")
	r.expect("support-bundle $DIR/b.tar.gz --timeout 100ms --log-file $DIR/log --metrics "+metrics, 0, "warning: status.json is left out")
	if files := r.unpack("b.tar.gz"); files["log.txt"] != "its last words\n" || !strings.Contains(files["about.txt"], "metrics.txt is left out") {
		t.Errorf("the bundle has %q", files)
	}
}
