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

func (b *bench) startSPDK(ctx context.Context) (*spdk, error) {
	folder, err := os.MkdirTemp(b.folder, "")
	if err != nil {
		return nil, err
	}
	s := &spdk{socket: filepath.Join(folder, "rpc.sock")}
	s.subject = subject{path: filepath.Join(folder, "cntrl"), layout: spdkSoftware, busy: s.busyTime, spins: true}
	s.process, err = startProcess(b.cpus.subject, folder, filepath.Join(b.spdkTree, "build", "bin", "nvmf_tgt"),
		"--cpumask", fmt.Sprint(b.cpus.subject), "--rpc-socket", s.socket, "--wait-for-rpc",
		"--no-huge", "--no-pci", "--mem-size", "1024", "--disable-cpumask-locks", "--num-trace-entries", "0")
	if err != nil {
		return nil, fmt.Errorf("start SPDK: %w", err)
	}
	if err := s.configure(ctx, folder, b.load.target.port); err != nil {
		defer s.stop()
		return nil, s.explain(err)
	}
	s.signal(syscall.SIGSTOP)
	return s, nil
}

func (s *spdk) configure(ctx context.Context, folder string, port int) error {
	if err := s.await(ctx, func() error { return s.call(ctx, "spdk_get_version", nil, nil) }); err != nil {
		return err
	}
	for _, step := range []struct {
		method string
		params object
	}{
		{"bdev_set_options", object{"bdev_auto_examine": false}},
		{"framework_start_init", nil},
		{"bdev_nvme_attach_controller", object{
			"name": "remote", "trtype": "tcp", "adrfam": "ipv4", "traddr": "127.0.0.1", "trsvcid": strconv.Itoa(port),
			"subnqn": targetNQN, "hdgst": true, "ddgst": true,
		}},
		{"accel_crypto_key_create", object{"name": "key", "cipher": "AES_XTS", "key": rig.Key, "key2": rig.Key2}},
		{"bdev_crypto_create", object{"name": "encrypted", "base_bdev_name": "remoten1", "key_name": "key"}},
		{"nvmf_create_transport", object{"trtype": "VFIOUSER"}},
		{"nvmf_create_subsystem", object{"nqn": spdkNQN, "allow_any_host": true}},
		{"nvmf_subsystem_add_ns", object{"nqn": spdkNQN, "namespace": object{"bdev_name": "encrypted"}}},
		{"nvmf_subsystem_add_listener", object{"nqn": spdkNQN, "listen_address": object{"trtype": "VFIOUSER", "traddr": folder, "trsvcid": "0"}}},
	} {
		if err := s.call(ctx, step.method, step.params, nil); err != nil {
			return err
		}
	}
	return nil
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
