package target_test

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/google/uuid"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/bdev/remote"
	"github.com/npid-project/npid/crypto"
	"github.com/npid-project/npid/internal/pollertest"
	"github.com/npid-project/npid/internal/target"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvmf"
	"github.com/npid-project/npid/nvmf/tcptarget"
	"github.com/npid-project/npid/poller"
)

const (
	hostNQN  = "nqn.2026-01.test:host"
	patience = time.Minute
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func start(t *testing.T, config target.Config) *target.Target {
	t.Helper()
	started, err := target.Start(config)
	must(t, err)
	t.Cleanup(func() { must(t, started.Close()) })
	return started
}

func TestFileKeepsItsUUIDUntilItIsReplaced(t *testing.T) {
	path := filepath.Join(t.TempDir(), "disk")
	serve := func(bytes uint64) target.Namespace {
		started := start(t, target.Config{Namespaces: []target.Namespace{{Path: path, Bytes: bytes}}})
		must(t, started.Close())
		return started.Namespaces[0]
	}
	first := serve(1 << 20)
	if again := serve(0); again != first || first.UUID == uuid.Nil {
		t.Errorf("%+v came back as %+v", first, again)
	}
	must(t, os.Remove(path))
	if replaced := serve(1 << 20); replaced.UUID == first.UUID {
		t.Error("a new file took the UUID of a deleted one")
	}

	must(t, os.WriteFile(path+".uuid", []byte("damaged"), 0o600))
	if _, err := target.Start(target.Config{Namespaces: []target.Namespace{{Path: path}}}); err == nil {
		t.Error("a damaged UUID was accepted")
	}
}

func TestFailedStartReleasesItsFiles(t *testing.T) {
	file := target.Namespace{Path: filepath.Join(t.TempDir(), "disk"), Bytes: 4096, UUID: uuid.New()}
	_, err := target.Start(target.Config{Namespaces: []target.Namespace{file, {Bytes: 4096, UUID: file.UUID}}})
	if !errors.Is(err, nvmf.ErrNamespaceExists) {
		t.Errorf("a repeated UUID gave %v", err)
	}
	start(t, target.Config{Namespaces: []target.Namespace{file}})
}

func attach(t *testing.T, p *poller.Poller, address string, id uuid.UUID) *remote.Volume {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	t.Cleanup(cancel)
	fabric := remote.NewFabric(remote.Config{Pollers: []*poller.Poller{p}})
	t.Cleanup(fabric.Close)
	volume, err := fabric.Attach(ctx, remote.Spec{ID: id, HostNQN: hostNQN, Discovery: []remote.Endpoint{{Address: address}}})
	must(t, err)
	t.Cleanup(func() { must(t, volume.Close(ctx)) })
	return volume
}

// transferAll moves data in the longest chunks, all at once.
func transferAll(t *testing.T, p *poller.Poller, channel bdev.Channel, op bdev.Op, data []byte) {
	const chunkBlocks = bdev.MaxTransferBytes / target.DefaultBlockBytes
	statuses := make(chan nvme.Status, len(data)/bdev.MaxTransferBytes)
	p.Post(func() {
		for i := range cap(statuses) {
			r := &bdev.Request{Op: op, LBA: uint64(i * chunkBlocks), Blocks: chunkBlocks, Done: func(s nvme.Status) { statuses <- s }}
			r.Data.Begin(p.Accel(), bdev.MaxTransferBytes)
			r.Data.AppendCopy(&accel.Region{Bytes: data[i*bdev.MaxTransferBytes:]})
			channel.Submit(r)
		}
	})
	for range cap(statuses) {
		must(t, (<-statuses).Err())
	}
}

// The daemon serves remote volumes again from the poller that reaches them. So
// the server must not take the buffers that the volume needs, however few there are.
func TestEncryptedRemoteVolumeIsServedAgain(t *testing.T) {
	data := make([]byte, 6<<20)
	random := rand.NewChaCha8([32]byte{})
	_, _ = random.Read(data)
	back := start(t, target.Config{Namespaces: []target.Namespace{{Bytes: uint64(len(data))}}})
	id := back.Namespaces[0].UUID

	card, err := poller.Start(poller.Config{Driver: pollertest.Driver(t), PoolBytes: accel.MaxBufferBytes})
	must(t, err)
	t.Cleanup(card.Stop)
	key, err := crypto.NewKey(data[:32], data[32:64])
	must(t, err)
	var layout crypto.Layout
	encrypted, err := crypto.NewDevice(attach(t, card, back.Address(), id), key, layout)
	must(t, err)
	subsystem, err := nvmf.NewSubsystem(nvmf.SubsystemConfig{NQN: "nqn.2026-01.test:card"})
	must(t, err)
	t.Cleanup(subsystem.Close)
	must(t, subsystem.AddNamespace(1, id, encrypted))
	server, err := tcptarget.NewServer(tcptarget.Config{Pollers: []*poller.Poller{card}})
	must(t, err)
	t.Cleanup(server.Close)
	must(t, server.AddSubsystem(subsystem, tcptarget.Access{Hosts: []string{hostNQN}}))
	port, err := server.Listen("127.0.0.1:0")
	must(t, err)

	host := pollertest.Start(t, 1)[0]
	volume := attach(t, host, port.Addr().String(), id)
	var channel bdev.Channel
	host.Call(func() { channel = volume.Open(host) })
	defer host.Call(channel.Close)
	read := make([]byte, len(data))
	transferAll(t, host, channel, bdev.OpWrite, data)
	transferAll(t, host, channel, bdev.OpRead, read)
	if !bytes.Equal(read, data) {
		t.Error("the data read back wrong")
	}
	if stored := back.Stored(1, 4096, 4096); bytes.Equal(stored, data[4096:8192]) || bytes.Equal(stored, make([]byte, 4096)) {
		t.Error("the far target does not hold ciphertext")
	}
}
