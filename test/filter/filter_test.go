//go:build system

package filter

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/internal/target"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	"github.com/npid-project/npid/test/internal/rig"
)

func TestMain(m *testing.M) { os.Exit(rig.Main(m)) }

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// machine is a network namespace, and the thread that lives in it.
type machine struct {
	thread int
	work   chan func()
}

func newMachine(t *testing.T) *machine {
	m, made := &machine{work: make(chan func())}, make(chan error)
	go func() {
		runtime.LockOSThread()
		m.thread = unix.Gettid()
		made <- unix.Unshare(unix.CLONE_NEWNET)
		for work := range m.work {
			work()
		}
	}()
	t.Cleanup(func() { close(m.work) })
	must(t, <-made)
	return m
}

// do runs work where the sockets and processes that it makes belong to the machine.
func (m *machine) do(t *testing.T, work func() error) {
	t.Helper()
	done := make(chan error)
	m.work <- func() { done <- work() }
	must(t, <-done)
}

func ip(format string, args ...any) error {
	command := exec.Command("ip", "-batch", "-")
	command.Stdin = strings.NewReader(strings.ReplaceAll(fmt.Sprintf(format, args...), "; ", "\n"))
	if output, err := command.CombinedOutput(); err != nil {
		return fmt.Errorf("%w: %s", err, output)
	}
	return nil
}

const (
	config  = "fabric: {defaults: {fence_time: 50ms}, ports: [{interface: data0, addresses: [192.0.2.1/24], filter: true}]}"
	metrics = "192.0.2.1:9464"
)

// connect moves the test's goroutine into the card's namespace. Its data0 shares a switch with an array and a stranger.
func connect(t *testing.T) (array, stranger *machine) {
	rig.Program(t, "npid") // while the network is still there
	array, stranger = newMachine(t), newMachine(t)
	runtime.LockOSThread()
	must(t, unix.Unshare(unix.CLONE_NEWNET))
	card := unix.Gettid()
	array.do(t, func() error {
		return ip("link add switch up type bridge; address add 192.0.2.2/24 dev switch; address add 192.0.2.3/24 dev switch; "+
			"link add card up master switch type veth peer data0 netns %d; link add stranger up master switch type veth peer eth0 netns %d",
			card, stranger.thread)
	})
	stranger.do(t, func() error { return ip("link set eth0 up; address add 192.0.2.66/24 dev eth0") })
	return array, stranger
}

// metric scrapes the daemon from another machine, and so through the filter.
func metric(t *testing.T, from *machine, series string) float64 {
	t.Helper()
	var conn net.Conn
	from.do(t, func() (err error) { conn, err = net.DialTimeout("tcp", metrics, rig.Patience); return err })
	defer conn.Close()
	fmt.Fprint(conn, "GET /metrics HTTP/1.0\r\n\r\n")
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	must(t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	must(t, err)
	match := regexp.MustCompile(`(?m)^` + series + ` (\S+)$`).FindSubmatch(text)
	if match == nil {
		t.Fatalf("no %s in:\n%s", series, text)
	}
	value, err := strconv.ParseFloat(string(match[1]), 64)
	must(t, err)
	return value
}

// startFio verifies a device again and again, until stop.
func startFio(t *testing.T, device, socket string) (stop func()) {
	server := exec.Command(rig.Program(t, "npihost"), "nbd", device, "--socket", socket)
	started, err := server.StdoutPipe()
	must(t, err)
	must(t, server.Start())
	t.Cleanup(func() { _, _ = server.Process.Kill(), server.Wait() })
	_, err = bufio.NewReader(started).ReadString('\n')
	must(t, err)

	var output bytes.Buffer
	fio := exec.CommandContext(t.Context(), "sh", "-ec", `until [ -e "$0.stop" ]; do fio --name=verified --ioengine=nbd --uri="nbd+unix:///?socket=$0" \
		--rw=randwrite --bsrange=4k-128k --size=8m --iodepth=16 --verify=crc32c --verify_fatal=1 --verify_state_save=0; done`, socket)
	fio.Stdout, fio.Stderr = &output, &output
	must(t, fio.Start())
	return func() {
		must(t, os.WriteFile(socket+".stop", nil, 0o600))
		if err := fio.Wait(); err != nil {
			t.Errorf("fio: %v\n%s", err, &output)
		}
	}
}

func TestFioRunsWhileAFloodIsDropped(t *testing.T) {
	const floodPackets = 5000
	array, stranger := connect(t)
	var storage *target.Target
	array.do(t, func() (err error) {
		storage, err = target.Start(target.Config{
			Listen: []string{"192.0.2.2:4420", "192.0.2.3:4420"}, Namespaces: []target.Namespace{{Bytes: 8 << 20}},
		})
		return err
	})
	t.Cleanup(func() { must(t, storage.Close()) })
	daemon := rig.StartDaemon(t, rig.Options{Supervised: true, Config: config, Metrics: metrics})
	device, volume := daemon.CreateDevice(t, rig.Function(0)), storage.Namespaces[0].UUID.String()
	daemon.Attach(t, device, rig.Volume(volume, "192.0.2.2:4420"))
	stop := startFio(t, device.GetPath(), daemon.Path("nbd"))

	victim, err := net.ListenPacket("udp", "192.0.2.1:7")
	must(t, err)
	defer victim.Close()
	var flood net.Conn
	stranger.do(t, func() (err error) { flood, err = net.Dial("udp", "192.0.2.1:7"); return err })
	defer flood.Close()
	send := func(packets int) {
		for range packets {
			_, _ = flood.Write(make([]byte, 1000)) // The count shows what arrived.
		}
	}
	const drops = `npid_port_filter_dropped_packets_total\{interface="data0"\}`
	for _, replace := range []func(testing.TB){daemon.Restart, daemon.Kill, nil} {
		rig.Eventually(t, "fio to write over both paths that discovery names", func() bool {
			paths := daemon.Describe(t, volume).GetPaths()
			return len(paths) == 2 && paths[0].GetState() == npidv1.PathState_PATH_STATE_LIVE && paths[1].GetState() == paths[0].GetState() &&
				metric(t, stranger, `npid_volume_operations_total\{.*op="write".*\}`) > 50
		})
		before := metric(t, stranger, drops)
		send(floodPackets)
		rig.Eventually(t, "the flood to be counted", func() bool { return metric(t, stranger, drops) >= before+floodPackets })
		if replace == nil {
			break
		}
		replaced, sent := make(chan struct{}), make(chan struct{})
		go func() {
			defer close(sent)
			for range floodPackets {
				select {
				case <-replaced:
					return
				case <-time.After(time.Millisecond):
					send(1)
				}
			}
		}()
		replace(t)
		close(replaced)
		<-sent
	}
	stop()
	must(t, victim.SetReadDeadline(time.Now().Add(10*time.Millisecond)))
	if _, from, err := victim.ReadFrom(make([]byte, 1)); err == nil {
		t.Errorf("a packet from %s got through", from)
	}
}

func TestListenerOfADeviceIsAdmitted(t *testing.T) {
	_, stranger := connect(t)
	daemon := rig.StartDaemon(t, rig.Options{Supervised: true, Config: config})
	_, err := daemon.Control.CreateDevice(rig.Context(t), &npidv1.CreateDeviceRequest{Spec: &npidv1.DeviceSpec{
		Kind: &npidv1.DeviceSpec_Tcp{Tcp: &npidv1.TcpSpec{Subnqn: "nqn.2026-12.test:filter", Listeners: []string{"192.0.2.1:4420"}}},
	}})
	must(t, err)
	for range 2 {
		stranger.do(t, func() error {
			conn, err := net.DialTimeout("tcp", "192.0.2.1:4420", rig.Patience)
			if err == nil {
				err = conn.Close()
			}
			return err
		})
		daemon.Restart(t)
	}
}

func TestWithoutCapabilitiesItSaysSoAndRunsOn(t *testing.T) {
	_, stranger := connect(t)
	must(t, ip("link set data0 up; address add 192.0.2.1/24 dev data0"))
	daemon := rig.StartDaemon(t, rig.Options{Config: config, Metrics: metrics, Shell: `set -- setpriv --bounding-set=-all "$@"`})
	if metric(t, stranger, `npid_port_filter_attached\{interface="data0"\}`) != 0 {
		t.Error("the filter counts as attached")
	}
	rig.Eventually(t, "the log to name the capabilities", func() bool { return strings.Contains(daemon.Log(), "CAP_BPF") })
}

func TestTheDocumentedCapabilitiesAreEnough(t *testing.T) {
	_, stranger := connect(t)
	daemon := rig.StartDaemon(t, rig.Options{
		Supervised: true, Config: config, Metrics: metrics, Shell: `set -- setpriv --bounding-set=-all,+bpf,+net_admin "$@"`,
	})
	if daemon.Restart(t); metric(t, stranger, `npid_port_filter_attached\{interface="data0"\}`) != 1 {
		t.Error("the filter is not attached")
	}
}
