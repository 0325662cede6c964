package demo

import (
	"bytes"
	"context"
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/npid-project/npid/internal/host"
)

// screen calls then once the output holds cue.
type screen struct {
	bytes.Buffer
	cue  string
	then func()
}

func (s *screen) Write(p []byte) (int, error) {
	s.Buffer.Write(p)
	if s.then != nil && bytes.Contains(p, []byte(s.cue)) {
		s.then()
	}
	return len(p), nil
}

// run checks that the demo leaves no file behind.
func run(ctx context.Context, t *testing.T, out *screen, keep bool) error {
	t.Helper()
	dir, err := os.MkdirTemp("/tmp", "demo")
	if err != nil {
		t.Fatal(err)
	}
	t.Setenv("TMPDIR", dir)
	err = Run(ctx, out, Options{Keep: keep, LoadTime: 20 * time.Millisecond})
	if err := os.Remove(dir); errors.Is(err, fs.ErrExist) {
		t.Errorf("files are left in %s", dir)
	}
	return err
}

func TestDemo(t *testing.T) {
	var out screen
	if err := run(t.Context(), t, &out, false); err != nil {
		t.Fatalf("%v\n%s", err, &out)
	}
	for want, times := range map[string]int{"AES-256-XTS": 1, "were right": 1, "|The target never|": 1, " µs\n": len(loads)} {
		if strings.Count(out.String(), want) != times {
			t.Errorf("want %q %d times in\n%s", want, times, &out)
		}
	}
}

func TestKeepPrintsAddressesThatWork(t *testing.T) {
	ctx, stop := context.WithCancel(t.Context())
	out := &screen{cue: "Ctrl-C"}
	out.then = func() {
		defer stop()
		printed := func(pattern string) string { return regexp.MustCompile(pattern).FindStringSubmatch(out.String())[1] }
		status, err := exec.Command("go", "run", "github.com/npid-project/npid/cmd/npictl",
			"status", "--address", printed(`NPID_ADDRESS=(\S+)`)).CombinedOutput()
		if err != nil || !bytes.Contains(status, []byte("online")) {
			t.Errorf("npictl status: %v\n%s", err, status)
		}
		drive, err := host.Open(ctx, printed(`"path":"([^"]+)"`), host.Options{})
		if err == nil {
			err = drive.Close(ctx)
		}
		if err != nil {
			t.Errorf("a second host: %v", err)
		}
	}
	if err := run(ctx, t, out, true); err != nil || ctx.Err() == nil {
		t.Fatalf("%v\n%s", err, out)
	}
}

func TestInterruptCleansUp(t *testing.T) {
	for _, cue := range []string{"Target", "Host "} {
		ctx, stop := context.WithCancel(t.Context())
		if err := run(ctx, t, &screen{cue: cue, then: stop}, false); err == nil || err.Error() != "interrupted" {
			t.Errorf("after %q: %v", cue, err)
		}
		stop()
	}
}
