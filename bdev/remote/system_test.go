//go:build system

package remote

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/bdev/remote/linkwatch"
	"github.com/npid-project/npid/internal/target"
	"github.com/npid-project/npid/tcp"
)

// TestMain runs the tests in a network namespace of their own, which needs root.
func TestMain(m *testing.M) {
	const marker = "REMOTE_TEST_IN_NAMESPACE"
	var err error
	if os.Getenv(marker) == "" {
		again := exec.Command(os.Args[0], os.Args[1:]...)
		again.Env, again.Stdout, again.Stderr = append(os.Environ(), marker+"=1"), os.Stdout, os.Stderr
		again.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
		err = again.Run()
	} else if err = ip("link set lo up"); err == nil {
		os.Exit(m.Run())
	}
	if err != nil {
		fmt.Println("in a new network namespace:", err)
		os.Exit(1)
	}
}

func ip(args string) error {
	if out, err := exec.Command("ip", strings.Fields(args)...).CombinedOutput(); err != nil {
		return fmt.Errorf("ip %s: %w: %s", args, err, out)
	}
	return nil
}

// cabled is a volume with two paths. Path n leaves by the veth data<n>, whose
// peer<n> is in the target's namespace.
type cabled struct {
	*Volume
	t        testing.TB
	atTarget chan func() // runs on a thread in the target's namespace

	reads   atomic.Int64
	longest atomic.Int64 // nanoseconds of the slowest read
}

func newCabled(t testing.TB, settings Settings) *cabled {
	c := &cabled{t: t, atTarget: make(chan func())}
	go func() {
		runtime.LockOSThread() // Never unlocked, so the thread ends with the goroutine.
		for do := range c.atTarget {
			do()
		}
	}()
	t.Cleanup(func() { close(c.atTarget) })
	c.onTarget(func() error { return unix.Unshare(unix.CLONE_NEWNET) })
	var thread int
	c.onTarget(func() error { thread = unix.Gettid(); return nil })
	spec := Spec{ID: volumeID(1), HostNQN: hostNQN, SubNQN: subNQN}
	config := targetConfig(1)
	for n := range 2 {
		// If both ends have one index, Linux reports their carrier only once a second.
		must(t, ip(fmt.Sprintf("link add data%d index 10%[1]d type veth peer name peer%[1]d index 20%[1]d netns %d", n, thread)))
		t.Cleanup(func() { must(t, ip(fmt.Sprintf("link delete data%d", n))) })
		must(t, ip(fmt.Sprintf("address add 10.9.%d.1/24 dev data%[1]d", n)))
		must(t, ip(fmt.Sprintf("link set data%d up", n)))
		c.targetIP("address add 10.9.%d.2/24 dev peer%[1]d", n)
		c.targetIP("link set peer%d up", n)
		spec.Paths = append(spec.Paths, Endpoint{Address: fmt.Sprintf("10.9.%d.2:4420", n)})
		config.Listen = append(config.Listen, spec.Paths[n].Address)
	}
	spec.Paths[0].Interface, spec.Paths[1].Source = "data0", "10.9.1.1"
	var remote *target.Target
	c.onTarget(func() (err error) { remote, err = target.Start(config); return err })
	t.Cleanup(func() { must(t, remote.Close()) })

	links, err := linkwatch.New()
	must(t, err)
	t.Cleanup(links.Close)
	f := startFabric(t, Config{Links: links}, settings)
	eventually(t, "the links to carry traffic", func() bool {
		c.Volume, err = f.Attach(t.Context(), spec)
		return err == nil
	})
	c.awaitBoth()
	c.keepReading()
	return c
}

func (c *cabled) onTarget(do func() error) {
	result := make(chan error)
	c.atTarget <- func() { result <- do() }
	must(c.t, <-result)
}

func (c *cabled) targetIP(format string, path int) {
	c.onTarget(func() error { return ip(fmt.Sprintf(format, path)) })
}

func (c *cabled) keepReading() {
	reader, data := newClient(c.Volume, 0), make([]byte, 4096)
	var stop atomic.Bool
	result := make(chan error)
	go func() {
		var err error
		for ; err == nil && !stop.Load(); c.reads.Add(1) {
			start := time.Now()
			err = reader.do(bdev.OpRead, 0, data)
			c.longest.Store(max(c.longest.Load(), int64(time.Since(start))))
		}
		result <- err
	}()
	c.t.Cleanup(func() {
		stop.Store(true)
		must(c.t, <-result)
	})
}

func (c *cabled) awaitBoth() {
	eventually(c.t, "both paths", func() bool { return len(*c.routes.Load()) == 2 })
}

func (c *cabled) resolving() bool {
	neighbours, err := exec.Command("ip", "neighbour", "show", "nud", "incomplete").Output()
	must(c.t, err)
	return len(neighbours) > 0
}

// awaitARP outlasts the three probes that the last packets of a broken connection set off.
func (c *cabled) awaitARP() {
	eventually(c.t, "address resolution to give up", func() bool {
		time.Sleep(200 * time.Millisecond)
		return !c.resolving()
	})
}

// failOver breaks the path in use, waits for reads to go on without it, and mends it.
// It returns the longest that a read waited, how long the mended path took to return, and its error.
func (c *cabled) failOver(breakPath, mendPath string) (stall, rejoin time.Duration, err error) {
	inUse := 0
	if (*c.routes.Load())[0].session.path.key.endpoint.Interface == "" {
		inUse = 1
	}
	c.longest.Store(0)
	c.targetIP(breakPath, inUse)
	eventually(c.t, "the path to fail", func() bool { return c.Status().State == Degraded })
	reads := c.reads.Load()
	err = c.Status().Paths[inUse].Err
	eventually(c.t, "more reads", func() bool { return c.reads.Load() > reads+10 })
	stall = time.Duration(c.longest.Load())
	c.awaitARP()
	c.targetIP(mendPath, inUse)
	mended := time.Now()
	c.awaitBoth()
	return stall, time.Since(mended), err
}

const (
	pullCable = "link set peer%d down"
	plugCable = "link set peer%d up"
	dropAll   = "route add blackhole 10.9.%d.1/32"
	dropNone  = "route delete blackhole 10.9.%d.1/32"
)

// The timeouts are longer than the test waits, so only a link event can cause the failover.
func TestPulledCableFailsOver(t *testing.T) {
	c := newCabled(t, patient)
	for range 2 {
		if _, _, err := c.failOver(pullCable, plugCable); !errors.Is(err, linkwatch.ErrDown) {
			t.Errorf("the path failed with %v", err)
		}
	}
}

// A dial on a dead link would leave a neighbour entry that Linux probes again only a second later.
func TestDeadLinkIsNotDialled(t *testing.T) {
	c := newCabled(t, patient)
	c.targetIP(pullCable, 0)
	eventually(t, "the path to fail", func() bool { return c.Status().State == Degraded })
	c.awaitARP()
	for end := time.Now().Add(longestBackOff + time.Second); time.Now().Before(end); time.Sleep(100 * time.Millisecond) {
		if c.resolving() {
			t.Fatal("the kernel is looking for the target again")
		}
	}
	c.targetIP(plugCable, 0)
	c.awaitBoth()
}

func TestSilentlyDroppedPathFailsOver(t *testing.T) {
	settings := patient
	settings.KeepAlive = 4 * time.Second
	if _, _, err := newCabled(t, settings).failOver(dropAll, dropNone); !errors.Is(err, tcp.ErrTimeout) {
		t.Errorf("the path failed with %v", err)
	}
}

// BenchmarkFailoverStall reports the longest that a read waited while its path failed, and that a mended path stayed away.
func BenchmarkFailoverStall(b *testing.B) {
	for _, fault := range []struct{ name, cause, mend string }{{"cable", pullCable, plugCable}, {"silence", dropAll, dropNone}} {
		b.Run(fault.name, func(b *testing.B) {
			c := newCabled(b, Settings{})
			var worst, slowest time.Duration
			for b.Loop() {
				stall, rejoin, _ := c.failOver(fault.cause, fault.mend)
				worst, slowest = max(worst, stall), max(slowest, rejoin)
			}
			b.ReportMetric(worst.Seconds()*1000, "worst-stall-ms")
			b.ReportMetric(slowest.Seconds()*1000, "worst-rejoin-ms")
		})
	}
}
