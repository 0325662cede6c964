//go:build spdk

package restart

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/google/uuid"

	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/test/internal/rig"
)

const spdkConfig = `{"subsystems": [
{"subsystem": "bdev", "config": [{"method": "bdev_malloc_create", "params": {"name": "disk", "num_blocks": 1024, "block_size": 4096, "uuid": %[1]q}}]},
{"subsystem": "nvmf", "config": [
 {"method": "nvmf_create_transport", "params": {"trtype": "TCP"}},
 {"method": "nvmf_create_subsystem", "params": {"nqn": %[2]q, "allow_any_host": true}},
 {"method": "nvmf_subsystem_add_ns", "params": {"nqn": %[2]q, "namespace": {"bdev_name": "disk", "ptpl_file": %[3]q}}},
 {"method": "nvmf_subsystem_add_listener", "params": {"nqn": "nqn.2014-08.org.nvmexpress.discovery",
  "listen_address": {"trtype": "TCP", "adrfam": "IPv4", "traddr": "127.0.0.1", "trsvcid": %[4]q}}},
 {"method": "nvmf_subsystem_add_listener", "params": {"nqn": %[2]q,
  "listen_address": {"trtype": "TCP", "adrfam": "IPv4", "traddr": "127.0.0.1", "trsvcid": %[4]q}}}]}]}`

const spdkNQN = "nqn.2026-01.test:spdk"

// startSPDK serves one namespace, whose reservations go to the file persisted.
func startSPDK(t *testing.T) (address, id, persisted string) {
	t.Helper()
	tree, dir, address, id := os.Getenv("SPDK_DIR"), rig.Folder(t), rig.FreeAddress(t), uuid.NewString()
	if tree == "" {
		t.Fatal("set SPDK_DIR to a built SPDK tree")
	}
	rig.Program(t, "npid") // It is built before SPDK spins.
	_, port, _ := net.SplitHostPort(address)
	config, persisted := filepath.Join(dir, "config.json"), filepath.Join(dir, "reservations.json")
	spdk := exec.CommandContext(t.Context(), filepath.Join(tree, "build", "bin", "nvmf_tgt"), "--json", config, "-r", filepath.Join(dir, "rpc"),
		"--no-huge", "--no-pci", "-s", "1024", "--disable-cpumask-locks", "--num-trace-entries", "0")
	spdk.Stdout, spdk.Stderr = t.Output(), t.Output()
	if err := errors.Join(os.WriteFile(config, fmt.Appendf(nil, spdkConfig, id, spdkNQN, persisted, port), 0o600), spdk.Start()); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = spdk.Wait() })
	rig.Eventually(t, "SPDK to listen", func() bool {
		conn, err := net.Dial("tcp", address)
		return err == nil && conn.Close() == nil
	})
	return address, id, persisted
}

func TestSPDKLosesNoUpdateOfTwoCards(t *testing.T) {
	address, id, _ := startSPDK(t)
	raceTwoCards(t, address, id)
}

func TestSPDKRefusesThePairOfAHostThatMayOnlyRead(t *testing.T) {
	address, id, _ := startSPDK(t)
	daemon, ctx := rig.StartDaemon(t, rig.Options{}), rig.Context(t)
	var hosts []*counter
	for i := range 2 {
		device, spec := daemon.CreateDevice(t, rig.Function(i)), rig.Volume(id, address)
		spec.Shared = true
		daemon.Attach(t, device, spec)
		hosts = append(hosts, openCounters(t, device, 1)...)
	}
	const writeExclusive = 1 << 8
	_, err := hosts[0].Do(ctx, nvme.Command{Opcode: nvme.OpReservationRegister, NSID: 1}, nvme.Marshal(&nvme.ReservationKeys{Other: 1}))
	mustSucceed(t, err)
	_, err = hosts[0].Do(ctx, nvme.Command{Opcode: nvme.OpReservationAcquire, NSID: 1, CDW10: writeExclusive}, nvme.Marshal(&nvme.ReservationKeys{Current: 1}))
	mustSucceed(t, err)
	for range 2 {
		hosts[1].submit(0)
		if statuses, err := hosts[1].await(ctx); err != nil || statuses[0].Code() != nvme.ReservationConflict {
			t.Fatalf("the pair gave %v: %v", statuses, err)
		}
	}
	if won, err := hosts[0].tryIncrement(ctx); !won {
		t.Errorf("the holder's pair did not write: %v", err)
	}
}

func TestSPDKStopsOldWritesToAnExclusiveVolume(t *testing.T) {
	address, id, persisted := startSPDK(t)
	rig.CheckExclusive(t, address, spdkNQN, id)
	if text, err := os.ReadFile(persisted); len(text) == 0 {
		t.Errorf("SPDK was not asked to keep the reservation through a restart: %v", err)
	}
}
