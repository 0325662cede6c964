package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"syscall"
	"time"

	"github.com/npid-project/npid/test/internal/rig"
)

const spdkNQN = "nqn.2026-01.org.npid:spdk"

// spdk is nvmf_tgt doing npid's job. Its reactor never sleeps, so it is stopped between its runs.
type spdk struct {
	subject
	socket string
}

type object = map[string]any

// rpc is a JSON-RPC call.
type rpc struct {
	method string
	params object
}

func (b *bench) startSPDK(ctx context.Context, plan deployment, undo *cleanups) (*spdk, error) {
	folder, err := os.MkdirTemp(b.folder, "")
	if err != nil {
		return nil, err
	}
	s := &spdk{socket: filepath.Join(folder, "rpc.sock")}
	s.subject = subject{open: openNVMe, layout: spdkSoftware, busy: s.busyTime, pauses: true}
	s.layout.sectorShift = plan.exports[0].sectorShift
	memoryMiB := 1024
	if len(plan.exports) > 1 {
		memoryMiB = 2560 + 16*len(plan.exports)
	}
	command := []string{b.spdkProgram(plan)}
	if plan.virtio {
		command = append(command, "-S", folder)
	}
	s.process, err = startProcess(plan.pollerCPUs, folder, append(command,
		"--cpumask", fmt.Sprint(plan.pollerCPUs), "--rpc-socket", s.socket, "--wait-for-rpc",
		"--no-huge", "--no-pci", "--mem-size", strconv.Itoa(memoryMiB), "--disable-cpumask-locks", "--num-trace-entries", "0")...)
	if err != nil {
		return nil, fmt.Errorf("start SPDK: %w", err)
	}
	undo.add(s.kill)
	if err := s.configure(ctx, folder, b.load.target.port, plan); err != nil {
		return nil, s.explain(err)
	}
	s.signal(syscall.SIGSTOP)
	return s, nil
}

func (s *spdk) configure(ctx context.Context, folder string, port int, plan deployment) error {
	keyFile := filepath.Join(folder, "psk")
	if err := os.WriteFile(keyFile, []byte(tlsKey), 0o600); err != nil {
		return err
	}
	steps := []rpc{{"bdev_set_options", object{"bdev_auto_examine": false}}}
	if tenants := len(plan.exports); tenants > 1 {
		steps = append(steps, rpc{"iobuf_set_options", object{"small_pool_count": 16384 + 256*tenants, "large_pool_count": 2048 + 32*tenants}})
	}
	steps = append(steps,
		rpc{"framework_start_init", nil},
		rpc{"keyring_file_add_key", object{"name": "psk", "path": keyFile}})
	if !plan.virtio {
		steps = append(steps, rpc{"nvmf_create_transport", object{"trtype": "VFIOUSER", "disable_mappable_bar0": plan.asVM}})
	}
	err := s.await(ctx, func() error { return s.call(ctx, "spdk_get_version", nil, nil) })
	if err == nil {
		err = s.callEach(ctx, steps)
	}
	if err != nil {
		return err
	}
	s.paths = make([]string, len(plan.exports))
	return severalAtOnce(len(plan.exports), func(i int) error {
		if plan.virtio {
			s.paths[i] = filepath.Join(folder, "vhost."+strconv.Itoa(i))
			return s.callEach(ctx, vhostSteps(plan.exports[i], s.paths[i], port))
		}
		device := filepath.Join(folder, strconv.Itoa(i))
		if err := os.Mkdir(device, 0o700); err != nil {
			return err
		}
		s.paths[i] = filepath.Join(device, "cntrl")
		return s.callEach(ctx, tenantSteps(plan.exports[i], device, port, plan.tls))
	})
}

func (s *spdk) callEach(ctx context.Context, steps []rpc) (err error) {
	for i := 0; err == nil && i < len(steps); i++ {
		err = s.call(ctx, steps[i].method, steps[i].params, nil)
	}
	return err
}

// volumeSteps make a bdev of an export, which has a subsystem to itself.
func volumeSteps(e export, port int, tls bool) (steps []rpc, encrypted string) {
	id := "t" + strconv.Itoa(e.serial)
	remote := object{
		"name": id, "trtype": "tcp", "adrfam": "ipv4", "traddr": "127.0.0.1", "trsvcid": strconv.Itoa(port),
		"subnqn": e.nqn, "hdgst": true, "ddgst": true,
	}
	if tls {
		remote["psk"] = "psk"
	}
	encrypted = id + "-encrypted"
	return []rpc{
		{"bdev_nvme_attach_controller", remote},
		{"accel_crypto_key_create", object{"name": id, "cipher": "AES_XTS", "key": rig.Key, "key2": rig.Key2}},
		{"bdev_crypto_create", object{"name": encrypted, "base_bdev_name": id + "n1", "key_name": id}},
	}, encrypted
}

// tenantSteps show an export as an NVMe device in the given folder.
func tenantSteps(e export, folder string, port int, tls bool) []rpc {
	steps, encrypted := volumeSteps(e, port, tls)
	nqn := spdkNQN + "t" + strconv.Itoa(e.serial)
	return append(steps, []rpc{
		{"nvmf_create_subsystem", object{"nqn": nqn, "allow_any_host": true}},
		{"nvmf_subsystem_add_ns", object{"nqn": nqn, "namespace": object{"bdev_name": encrypted}}},
		{"nvmf_subsystem_add_listener", object{"nqn": nqn, "listen_address": object{"trtype": "VFIOUSER", "traddr": folder, "trsvcid": "0"}}},
	}...)
}

// call makes one JSON-RPC call.
func (s *spdk) call(ctx context.Context, method string, params object, result any) error {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", s.socket)
	if err != nil {
		return err
	}
	defer conn.Close()
	request := object{"jsonrpc": "2.0", "id": 1, "method": method}
	if params != nil {
		request["params"] = params
	}
	reply := struct {
		Result any
		Error  *struct{ Message string }
	}{Result: result}
	if err = conn.SetDeadline(time.Now().Add(patience)); err == nil {
		err = json.NewEncoder(conn).Encode(request)
	}
	if err == nil {
		err = json.NewDecoder(conn).Decode(&reply)
	}
	switch {
	case err != nil:
		return fmt.Errorf("SPDK's %s: %w", method, err)
	case reply.Error != nil:
		return fmt.Errorf("SPDK's %s: %s", method, reply.Error.Message)
	}
	return nil
}

func (s *spdk) busyTime(ctx context.Context) (busy time.Duration, err error) {
	var result struct {
		TickRate float64 `json:"tick_rate"`
		Reactors []struct{ Busy float64 }
	}
	err = s.call(ctx, "framework_get_reactors", nil, &result)
	for _, reactor := range result.Reactors {
		busy += time.Duration(reactor.Busy / result.TickRate * float64(time.Second))
	}
	return busy, err
}
