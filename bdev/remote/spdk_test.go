//go:build spdk

package remote

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/uuid"

	"github.com/npid-project/npid/bdev"
)

const spdkConfig = `{"subsystems": [
{"subsystem": "bdev", "config": [{"method": "bdev_aio_create", "params": {"name": "file", "filename": %[1]q, "block_size": 4096}}]},
{"subsystem": "nvmf", "config": [
 {"method": "nvmf_set_crdt", "params": {"crdt1": 3}},
 {"method": "nvmf_create_transport", "params": {"trtype": "TCP"}},
 {"method": "nvmf_create_subsystem", "params": {"nqn": %[2]q, "allow_any_host": true}},
 {"method": "nvmf_subsystem_add_ns", "params": {"nqn": %[2]q, "namespace": {"bdev_name": "file", "uuid": %[3]q}}},
 {"method": "nvmf_subsystem_add_listener", "params": {"nqn": %[2]q,
  "listen_address": {"trtype": "TCP", "adrfam": "IPv4", "traddr": "127.0.0.1", "trsvcid": "%[4]d"}}}]}]}`

// traceSPDK runs SPDK's target on a file, under strace. stop returns the trace.
func traceSPDK(t *testing.T) (address string, stop func() string) {
	tree, dir := os.Getenv("SPDK_DIR"), t.TempDir()
	if tree == "" {
		t.Fatal("set SPDK_DIR to a built SPDK tree")
	}
	free, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	must(t, err)
	must(t, free.Close())
	disk, config, trace := filepath.Join(dir, "disk"), filepath.Join(dir, "config.json"), filepath.Join(dir, "trace")
	must(t, os.WriteFile(disk, make([]byte, 4<<20), 0o600))
	must(t, os.WriteFile(config, fmt.Appendf(nil, spdkConfig, disk, subNQN, uuid.UUID(volumeID(1)), free.Addr().(*net.TCPAddr).Port), 0o600))
	command := exec.Command("strace", "-f", "--seccomp-bpf", "-ttt", "-T", "-e", "trace=io_submit,fsync", "-e", "signal=none", "-o", trace,
		filepath.Join(tree, "build", "bin", "nvmf_tgt"), "--json", config, "--rpc-socket", filepath.Join(dir, "rpc"),
		"--no-huge", "--no-pci", "--mem-size", "1024", "--disable-cpumask-locks", "--num-trace-entries", "0")
	command.Stdout, command.Stderr, command.SysProcAttr = t.Output(), t.Output(), &syscall.SysProcAttr{Setpgid: true}
	must(t, command.Start())
	stop = func() string {
		if command.ProcessState == nil {
			_ = syscall.Kill(-command.Process.Pid, syscall.SIGTERM)
			_ = command.Wait()
		}
		text, _ := os.ReadFile(trace)
		return string(text)
	}
	t.Cleanup(func() { stop() })
	return free.Addr().String(), stop
}

// callsWithin lists the traced calls that succeeded, and that began and ended between two times.
func callsWithin(trace string, from, to time.Time) (calls []string) {
	for _, call := range regexp.MustCompile(`(?m) ([\d.]+) (\w+)\(.* = \d+ <([\d.]+)>$`).FindAllStringSubmatch(trace, -1) {
		start, _ := strconv.ParseFloat(call[1], 64)
		length, _ := strconv.ParseFloat(call[3], 64)
		if start*1e6 >= float64(from.UnixMicro()) && (start+length)*1e6 <= float64(to.UnixMicro()) {
			calls = append(calls, call[2])
		}
	}
	return calls
}

func TestSPDKSyncsBeforeADurableWriteCompletes(t *testing.T) {
	address, stop := traceSPDK(t)
	f := startFabric(t, Config{}, patient)
	type timedWrite struct {
		kind, want string
		from, to   time.Time
	}
	var writes []timedWrite
	for kind, want := range map[string]string{"cached": "io_submit", "FUA": "io_submit fsync", "write-through": "io_submit fsync"} {
		spec := Spec{ID: volumeID(1), HostNQN: hostNQN, SubNQN: subNQN, Paths: []Endpoint{{Address: address}}, WriteThrough: kind == "write-through"}
		var v *Volume
		eventually(t, "SPDK to listen", func() bool {
			time.Sleep(100 * time.Millisecond)
			v, _ = f.Attach(t.Context(), spec)
			return v != nil
		})
		c := newClient(v, 0)
		c.request.FUA = kind == "FUA"
		for lba := range uint64(10) {
			from := time.Now()
			must(t, c.do(bdev.OpWrite, lba, make([]byte, 4096)))
			writes = append(writes, timedWrite{kind, want, from, time.Now()})
		}
		c.poller.Call(c.channel.Close)
		must(t, v.Close(t.Context()))
	}
	trace := stop()
	for _, w := range writes {
		if got := strings.Join(callsWithin(trace, w.from, w.to), " "); got != w.want {
			t.Errorf("during a %s write SPDK called %q, want %q", w.kind, got, w.want)
		}
	}
}
