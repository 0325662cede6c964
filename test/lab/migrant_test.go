//go:build lab

package lab

import (
	"bufio"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/internal/host/virtio"
	"github.com/npid-project/npid/test/internal/rig"
)

// migrant is one of the QEMUs through which a guest from bin/initrd-fio passes.
type migrant struct {
	t              *testing.T
	folder         string
	qemu           *exec.Cmd
	agent, monitor net.Conn
	statuses       *bufio.Reader
	replies        *json.Decoder
}

type object = map[string]any

func listenUnix(t *testing.T, path string) *net.UnixListener {
	t.Helper()
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
	must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	must(t, listener.SetDeadline(time.Now().Add(bootTimeout)))
	return listener
}

func startMigrant(t *testing.T, image string, arguments ...string) *migrant {
	t.Helper()
	return bootMigrant(t, append(arguments, "-kernel", image+"/vmlinuz", "-initrd", image+"/initrd.cpio", "-append", migrantCommandLine)...)
}

// The guest must not touch a page just before the device fills it, or that would hide a fault in the log.
const migrantCommandLine = "console=ttyS0 loglevel=4 panic=-1 mitigations=off no_timer_check cryptomgr.notests init_on_alloc=0"

// bootMigrant leaves it to the arguments to say where the kernel comes from.
func bootMigrant(t *testing.T, arguments ...string) *migrant {
	t.Helper()
	m := &migrant{t: t, folder: rig.Folder(t)}
	agent, monitor := listenUnix(t, m.path("agent")), listenUnix(t, m.path("qmp"))
	console, err := os.Create(m.path("console"))
	must(t, err)
	defer console.Close()
	m.qemu = exec.Command("bin/qemu", append(arguments, "-serial", "unix:"+m.path("agent"), "-qmp", "unix:"+m.path("qmp"))...)
	m.qemu.Env = append(os.Environ(), "GUEST_MEMORY=384M")
	m.qemu.Stdout, m.qemu.Stderr, m.qemu.SysProcAttr = console, console, &syscall.SysProcAttr{Setpgid: true}
	must(t, m.qemu.Start())
	t.Cleanup(func() {
		if m.stop(); t.Failed() {
			text, _ := os.ReadFile(m.path("console"))
			t.Logf("a console:\n%s", text)
		}
	})
	m.agent, err = agent.Accept()
	must(t, err)
	m.monitor, err = monitor.Accept()
	must(t, err)
	m.statuses, m.replies = bufio.NewReader(m.agent), json.NewDecoder(m.monitor)
	m.execute("qmp_capabilities", object{})
	return m
}

func (m *migrant) path(name string) string { return filepath.Join(m.folder, name) }

func (m *migrant) stop() {
	if m.qemu.ProcessState == nil {
		_ = syscall.Kill(-m.qemu.Process.Pid, syscall.SIGKILL)
		_ = m.qemu.Wait()
	}
}

func (m *migrant) execute(command string, arguments object) object {
	m.t.Helper()
	must(m.t, m.monitor.SetDeadline(time.Now().Add(time.Minute)))
	must(m.t, json.NewEncoder(m.monitor).Encode(object{"execute": command, "arguments": arguments}))
	for {
		var reply struct{ Return, Error object }
		if err := m.replies.Decode(&reply); err != nil || reply.Error != nil {
			m.t.Fatalf("%s: %v %v", command, err, reply.Error)
		} else if reply.Return != nil {
			return reply.Return
		}
	}
}

func (m *migrant) awaitStatus(status string) (state object) {
	m.t.Helper()
	for start := time.Now(); ; time.Sleep(20 * time.Millisecond) {
		if state = m.execute("query-migrate", object{}); state["status"] == status {
			return state
		}
		if state["status"] == "failed" || time.Since(start) > time.Minute {
			m.t.Fatalf("the migration did not get to %s: %v", status, state)
		}
	}
}

// succeeds waits for the status of the guest's last command.
func (m *migrant) succeeds(timeout time.Duration) bool {
	_ = m.agent.SetDeadline(time.Now().Add(timeout)) // If it fails, so does the read.
	status, _ := m.statuses.ReadString('\n')
	return strings.TrimSpace(status) == "0"
}

// run fails the test unless the guest answers that the command has succeeded.
func (m *migrant) run(command string) {
	m.t.Helper()
	const timeout = 30 * time.Second
	const explain = "(sleep 20; cat /sys/block/vda/inflight /proc/interrupts; echo w >/proc/sysrq-trigger; dmesg | tail -n 60) & w=$!; "
	_ = m.agent.SetDeadline(time.Now().Add(timeout)) // If it fails, so does the write.
	if _, err := fmt.Fprintln(m.agent, explain+command+"; status=$?; kill $w; [ $status = 0 ]"); err != nil || !m.succeeds(timeout) {
		m.t.Fatalf("the guest failed at: %s", command)
	}
}

// withoutLogging returns a socket that leads to a back end, which never hears that it should log its writes.
func withoutLogging(t *testing.T, socket string) string {
	t.Helper()
	listener := listenUnix(t, filepath.Join(rig.Folder(t), "vhost"))
	go func() {
		front, err := listener.AcceptUnix()
		if err != nil {
			return
		}
		defer front.Close()
		if back, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: socket}); err == nil {
			defer back.Close()
			go relayMessages(back, front)
			relayMessages(front, back)
		}
	}()
	return listener.Addr().String()
}

func relayMessages(from, to *net.UnixConn) {
	le := binary.LittleEndian
	for {
		header, control := make([]byte, 12), make([]byte, 256)
		n, controlBytes, _, _, err := from.ReadMsgUnix(header, control)
		if err != nil || n < len(header) {
			return
		}
		payload := make([]byte, le.Uint32(header[8:]))
		_, _ = io.ReadFull(from, payload) // The next read fails too.
		if virtio.Request(le.Uint32(header)) == virtio.SetFeatures {
			le.PutUint64(payload, le.Uint64(payload)&^virtio.LogAll)
		}
		_, _, _ = to.WriteMsgUnix(append(header, payload...), control[:controlBytes], nil)
		parts, _ := unix.ParseSocketControlMessage(control[:controlBytes])
		for _, part := range parts {
			fds, _ := unix.ParseUnixRights(&part)
			for _, fd := range fds {
				_ = unix.Close(fd)
			}
		}
	}
}
