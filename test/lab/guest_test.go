//go:build lab

package lab

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

const (
	bootTimeout   = 4 * time.Minute
	scriptTimeout = 5 * time.Minute
)

// guest is a running Linux that takes shell scripts.
type guest struct {
	job   string // the folder that it sees as /job
	qemu  *exec.Cmd
	agent net.Conn
	boots chan int
	gone  chan struct{}

	mu       sync.Mutex
	scripts  int
	statuses map[string]chan int
}

type guestOptions struct {
	cpus    int
	systemd bool
	qemu    []string
}

func startGuest(options guestOptions) (*guest, error) {
	job, err := os.MkdirTemp("", "lab")
	if err != nil {
		return nil, err
	}
	g := &guest{job: job, boots: make(chan int, 1), gone: make(chan struct{})}
	g.statuses = map[string]chan int{"boot": g.boots}
	if err := g.boot(options); err != nil {
		err = fmt.Errorf("%w; the console says:\n%s", err, g.console())
		g.stop()
		return nil, err
	}
	return g, nil
}

func (g *guest) boot(options guestOptions) error {
	if options.systemd {
		if err := os.WriteFile(filepath.Join(g.job, "systemd"), nil, 0o644); err != nil {
			return err
		}
	}
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: filepath.Join(g.job, "agent")})
	if err != nil {
		return err
	}
	defer listener.Close()
	console, err := os.Create(filepath.Join(g.job, "console"))
	if err != nil {
		return err
	}
	defer console.Close()

	g.qemu = exec.Command("bin/guest", append([]string{"bin/agent", "-serial", "unix:" + listener.Addr().String()}, options.qemu...)...)
	g.qemu.Env = append(os.Environ(), "JOB_DIR="+g.job, "GUEST_SECONDS=1800", "GUEST_CPUS="+strconv.Itoa(options.cpus))
	g.qemu.Stdout, g.qemu.Stderr = console, console
	g.qemu.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if err := g.qemu.Start(); err != nil {
		return err
	}
	_ = listener.SetDeadline(time.Now().Add(time.Minute))
	if g.agent, err = listener.Accept(); err != nil {
		return err
	}
	go g.readStatuses()
	_, err = g.await(g.boots, bootTimeout)
	return err
}

func (g *guest) readStatuses() {
	defer close(g.gone)
	for lines := bufio.NewScanner(g.agent); lines.Scan(); {
		name, text, _ := strings.Cut(strings.TrimSpace(lines.Text()), " ")
		status, _ := strconv.Atoi(text)
		g.mu.Lock()
		if waiter := g.statuses[name]; waiter != nil {
			waiter <- status
		}
		g.mu.Unlock()
	}
}

func (g *guest) await(statuses <-chan int, timeout time.Duration) (int, error) {
	select {
	case status := <-statuses:
		return status, nil
	case <-g.gone:
		return 0, errors.New("QEMU has ended")
	case <-time.After(timeout):
		return 0, fmt.Errorf("no answer from the guest in %v", timeout)
	}
}

func (g *guest) stop() {
	if g.qemu != nil && g.qemu.Process != nil {
		_ = syscall.Kill(-g.qemu.Process.Pid, syscall.SIGKILL)
		_ = g.qemu.Wait()
	}
	if g.agent != nil {
		<-g.gone
		_ = g.agent.Close()
	}
	_ = os.RemoveAll(g.job)
}

func (g *guest) console() string {
	text, _ := os.ReadFile(filepath.Join(g.job, "console"))
	return string(text[max(0, len(text)-8000):])
}

// start begins a script, which stops at its first failing command. wait returns its output.
func (g *guest) start(t *testing.T, format string, args ...any) (wait func() string) {
	t.Helper()
	script := fmt.Sprintf(format, args...)
	statuses := make(chan int, 1)
	g.mu.Lock()
	g.scripts++
	name := strconv.Itoa(g.scripts)
	g.statuses[name] = statuses
	g.mu.Unlock()
	must(t, os.WriteFile(filepath.Join(g.job, name+".sh"), []byte(script), 0o644))
	_, err := fmt.Fprintln(g.agent, name)
	must(t, err)

	return func() string {
		t.Helper()
		status, err := g.await(statuses, scriptTimeout)
		output, _ := os.ReadFile(filepath.Join(g.job, name+".out"))
		if err != nil || status != 0 {
			t.Fatalf("script:\n%s\nstatus %d, error %v, output:\n%s\nconsole:\n%s", script, status, err, output, g.console())
		}
		return strings.TrimSpace(string(output))
	}
}

func (g *guest) run(t *testing.T, format string, args ...any) string {
	t.Helper()
	return g.start(t, format, args...)()
}

func (g *guest) runJSON(t *testing.T, into any, format string, args ...any) {
	t.Helper()
	output := g.run(t, format, args...)
	if err := json.Unmarshal([]byte(output), into); err != nil {
		t.Fatalf("%v in:\n%s", err, output)
	}
}

// until waits for a shell condition to hold.
func (g *guest) until(t *testing.T, format string, args ...any) {
	t.Helper()
	g.run(t, "until %s; do [ $SECONDS -lt 90 ]; sleep 0.2; done", fmt.Sprintf(format, args...))
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
