package npictl

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/daemon"
	"github.com/npid-project/npid/internal/target"
)

// rig is a daemon, and a target with two ports and two volumes.
type rig struct {
	*testing.T
	dir     string
	config  *config.Config
	daemon  *daemon.Daemon
	target  *target.Target
	address string
	stdin   string
}

func newRig(t *testing.T, change ...func(*rig)) *rig {
	for _, name := range []string{"NPID_CERT", "NPID_CERT_KEY", "NPID_CA"} {
		t.Setenv(name, "")
	}
	r := &rig{T: t, config: config.Default()}
	var err error
	r.dir, err = os.MkdirTemp("", "npictl")
	r.must(err)
	t.Cleanup(func() { r.must(os.RemoveAll(r.dir)) })

	r.target, err = target.Start(target.Config{
		Listen: []string{"127.0.0.1:0", "127.0.0.1:0"}, Namespaces: []target.Namespace{{Bytes: 8 << 20}, {Bytes: 8 << 20}},
	})
	r.must(err)
	t.Cleanup(func() { r.must(r.target.Close()) })

	r.config.RunDir, r.config.StateDir, r.config.Metrics.Listen = r.dir, filepath.Join(r.dir, "state"), ""
	for _, f := range change {
		f(r)
	}
	r.start()
	t.Cleanup(func() { r.must(r.daemon.Close()) })
	r.write("key", keyHex+"\n")
	return r
}

func (r *rig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *rig) start() {
	var err error
	r.daemon, err = daemon.Start(r.config, daemon.Options{Log: zap.NewNop()})
	r.must(err)
	r.address = r.daemon.GRPCAddress()
}

func (r *rig) write(name, content string) string {
	path := filepath.Join(r.dir, name)
	r.must(os.WriteFile(path, []byte(content), 0o600))
	return path
}

func (r *rig) expand(text string) string {
	return strings.NewReplacer("$DIR", r.dir, "$TARGET", r.target.Address(), "$NQN", r.target.NQN(),
		"$V1", r.target.Namespaces[0].UUID.String(), "$V2", r.target.Namespaces[1].UUID.String()).Replace(text)
}

// args puts the address after the first word, which suits completion requests too.
func (r *rig) args(line string) []string {
	words := strings.Fields(r.expand(line))
	return append([]string{words[0], "--address=" + r.address}, words[1:]...)
}

// run returns the exit status and the output, with runs of spaces made one.
func (r *rig) run(line string) (int, string) {
	var out bytes.Buffer
	code := Run(r.Context(), r.args(line), strings.NewReader(r.stdin), &out, &out)
	if strings.Contains(strings.ToLower(out.String()), keyHex[:32]) || strings.Contains(out.String(), fabricKeyBody[:12]) {
		r.Errorf("npictl %s shows a key:\n%s", line, &out)
	}
	r.Logf("npictl %s\n%s", line, &out)
	return code, strings.Join(strings.FieldsFunc(out.String(), func(c rune) bool { return c == ' ' }), " ")
}

func (r *rig) matches(line string, code int, wants []string) bool {
	got, out := r.run(line)
	for _, want := range wants {
		if !strings.Contains(out, r.expand(want)) {
			return false
		}
	}
	return got == code
}

func (r *rig) expect(line string, code int, wants ...string) {
	r.Helper()
	if !r.matches(line, code, wants) {
		r.Fatalf("npictl %s: want exit status %d and %q", line, code, wants)
	}
}

func (r *rig) await(line string, code int, wants ...string) {
	r.Helper()
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(50 * time.Millisecond) {
		if r.matches(line, code, wants) {
			return
		}
	}
	r.expect(line, code, wants...)
}

func (r *rig) decode(line string, into any) {
	r.Helper()
	_, out := r.run(line + " --json")
	r.must(json.Unmarshal([]byte(out), into))
}

func (r *rig) provision() {
	r.Helper()
	r.expect("device create pf0vf1", 0, "$DIR/pf0vf1/cntrl")
	r.expect("volume attach $V1 -d pf0vf1 --discovery $TARGET --key-file $DIR/key", 0, "namespace 1 of pf0vf1", "8 MiB, AES-128-XTS")
}
