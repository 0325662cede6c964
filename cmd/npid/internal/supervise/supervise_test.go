package supervise_test

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/cmd/npid/internal/supervise"
	"github.com/npid-project/npid/handover"
)

// brokenVariable names a file. While it exists, a child fails before it is ready.
const brokenVariable = "SUPERVISE_TEST_BROKEN"

// tickVariable, if set, shortens the watchdog.
const tickVariable = "SUPERVISE_TEST_TICK"

// softLimit is the parent's limit on descriptors when it starts. Each child stores more.
const softLimit = 64

// TestMain lets this binary play the parent and its children.
func TestMain(m *testing.M) {
	var err error
	switch {
	case slices.Contains(os.Args, "--preflight"):
	case supervise.IsChild():
		err = child()
	case os.Getenv(brokenVariable) != "":
		if tick, err := time.ParseDuration(os.Getenv(tickVariable)); err == nil {
			*supervise.Tick = tick
		}
		err = supervise.Run(zap.NewNop(), supervise.Options{Folder: os.TempDir(), PreflightFlag: "--preflight"})
	default:
		m.Run()
		return
	}
	if err != nil {
		fmt.Println("failed:", err)
		os.Exit(1)
	}
	os.Exit(0)
}

// child counts the generations in a memfd, which it replaces each time and stores under two names.
func child() error {
	if _, err := os.Stat(os.Getenv(brokenVariable)); err == nil {
		return os.ErrInvalid
	}
	terminated := make(chan os.Signal, 1)
	signal.Notify(terminated, syscall.SIGTERM)
	store, err := handover.FromEnvironment()
	if err != nil {
		return err
	}
	inherited := slices.DeleteFunc(store.Names(""), func(name string) bool { return strings.HasPrefix(name, "filler") })
	var generation [1]byte
	if fd, ok := store.Take("count"); ok {
		if _, err := unix.Pread(fd, generation[:], 0); err != nil {
			return err
		}
	}
	generation[0]++
	fd, err := unix.MemfdCreate("count", unix.MFD_CLOEXEC)
	if err != nil {
		return err
	}
	if _, err := unix.Write(fd, generation[:]); err != nil {
		return err
	}
	names := []string{"count", "count again", "dropped"}
	for i := range softLimit {
		names = append(names, "filler"+strconv.Itoa(i))
	}
	for _, name := range names {
		if err := store.Put(name, fd); err != nil {
			return err
		}
	}
	store.Remove("dropped")
	if _, err := daemon.SdNotify(false, daemon.SdNotifyReady); err != nil {
		return err
	}
	fmt.Printf("%d generation %d inherited %q\n", os.Getpid(), generation[0], inherited)
	limit, err := daemon.SdWatchdogEnabled(false)
	for err == nil {
		select {
		case <-terminated:
			return nil
		case <-time.After(limit / 4):
			_, err = daemon.SdNotify(false, daemon.SdNotifyWatchdog)
		}
	}
	return err
}

type parent struct {
	*exec.Cmd
	lines *bufio.Reader
}

func startParent(t *testing.T, broken string) *parent {
	t.Helper()
	if testing.Short() {
		t.Skip("runs this binary again, which an emulator cannot")
	}
	cmd := exec.CommandContext(t.Context(), os.Args[0])
	cmd.Env = append(os.Environ(), brokenVariable+"="+broken)
	stdout, err := cmd.StdoutPipe()
	cmd.Stderr = cmd.Stdout
	if err != nil {
		t.Fatal(err)
	}
	var limit unix.Rlimit
	must(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	must(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: softLimit, Max: limit.Max}))
	err = cmd.Start()
	must(t, errors.Join(err, unix.Setrlimit(unix.RLIMIT_NOFILE, &limit)))
	return &parent{cmd, bufio.NewReader(stdout)}
}

func (p *parent) next(t *testing.T) (first, rest string) {
	t.Helper()
	line, err := p.lines.ReadString('\n')
	if err != nil {
		t.Fatal(err)
	}
	first, rest, _ = strings.Cut(strings.TrimSpace(line), " ")
	return first, rest
}

func (p *parent) expectChild(t *testing.T, generation int) (pid int) {
	t.Helper()
	first, rest := p.next(t)
	for first == "failed:" {
		first, rest = p.next(t)
	}
	want := fmt.Sprintf(`generation %d inherited ["count" "count again"]`, generation)
	if generation == 1 {
		want = "generation 1 inherited []"
	}
	pid, err := strconv.Atoi(first)
	if err != nil || rest != want {
		t.Fatalf("child said %s %s, want %s", first, rest, want)
	}
	return pid
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestDescriptorsSurviveRestartsCrashesAndABadUpgrade(t *testing.T) {
	broken := filepath.Join(t.TempDir(), "broken")
	p := startParent(t, broken)
	pid := p.expectChild(t, 1)
	const restarts = 10
	for generation := 2; generation <= restarts; generation++ {
		if generation%2 == 0 {
			must(t, syscall.Kill(pid, syscall.SIGKILL))
		} else {
			must(t, p.Process.Signal(syscall.SIGHUP))
		}
		pid = p.expectChild(t, generation)
	}

	must(t, os.WriteFile(broken, nil, 0o600))
	must(t, p.Process.Signal(syscall.SIGHUP))
	if first, _ := p.next(t); first != "failed:" {
		t.Fatal("the broken child ran")
	}
	must(t, os.Remove(broken))
	p.expectChild(t, restarts+1)

	must(t, p.Process.Signal(syscall.SIGTERM))
	if rest, _ := io.ReadAll(p.lines); len(rest) > 0 {
		t.Errorf("after SIGTERM: %s", rest)
	}
	must(t, p.Wait())
}

func TestHungChildIsReplaced(t *testing.T) {
	const tick = 400 * time.Millisecond
	t.Setenv(tickVariable, tick.String())
	t.Setenv("WATCHDOG_PID", "1") // as under a manager that watches the parent
	p := startParent(t, filepath.Join(t.TempDir(), "broken"))
	pid := p.expectChild(t, 1)
	time.Sleep(8 * tick)
	must(t, syscall.Kill(pid, syscall.SIGSTOP)) // It fails if the healthy child was ended.
	p.expectChild(t, 2)
	must(t, p.Process.Signal(syscall.SIGTERM))
	must(t, p.Wait())
}

func TestFirstChildThatFailsIsNotRetried(t *testing.T) {
	p := startParent(t, os.Args[0])
	output, _ := io.ReadAll(p.lines)
	if err := p.Wait(); err == nil || !strings.Contains(string(output), "exited with status 1") {
		t.Errorf("parent ended with %v and said %q", err, output)
	}
}
