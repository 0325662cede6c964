package remote

import (
	"bytes"
	"net"
	"testing"
	"time"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/internal/pollertest"
	"github.com/npid-project/npid/internal/target"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

// patient keeps connections up on an overloaded machine.
var patient = Settings{KeepAlive: 2 * time.Minute, AdminTimeout: time.Minute, CommandTimeout: time.Minute}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !done(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("waited in vain for %s", what)
		}
	}
}

func targetConfig(namespaces int, listen ...string) target.Config {
	config := target.Config{Listen: listen, NQN: subNQN}
	for number := range namespaces {
		config.Namespaces = append(config.Namespaces, target.Namespace{Bytes: 1 << 20, UUID: volumeID(number + 1)})
	}
	return config
}

func startTarget(t testing.TB, config target.Config) *target.Target {
	running, err := target.Start(config)
	must(t, err)
	t.Cleanup(func() { must(t, running.Close()) })
	return running
}

func startFabric(t testing.TB, config Config, settings Settings) *Fabric {
	config.Pollers, config.Settings = pollertest.Start(t, 2), func(Target) Settings { return settings }
	f := NewFabric(config)
	t.Cleanup(f.Close)
	return f
}

// client runs one request at a time on a running poller, and allocates nothing.
type client struct {
	poller  *poller.Poller
	channel bdev.Channel
	request bdev.Request
	memory  accel.Region
	submit  func()
	result  chan nvme.Status
}

func newClient(v *Volume, index int) *client {
	c := &client{poller: v.fabric.config.Pollers[index], result: make(chan nvme.Status, 1)}
	c.poller.Call(func() { c.channel = v.Open(c.poller) })
	c.request.Done = func(status nvme.Status) { c.result <- status }
	c.submit = func() {
		c.request.Data.Begin(c.poller.Accel(), len(c.memory.Bytes))
		c.request.Data.AppendCopy(&c.memory)
		c.channel.Submit(&c.request)
	}
	return c
}

// do works on blocks of 4096 bytes.
func (c *client) do(op bdev.Op, lba uint64, data []byte) error {
	c.request.Op, c.request.LBA, c.request.Blocks, c.memory.Bytes = op, lba, uint32(len(data)/4096), data
	c.poller.Post(c.submit)
	return (<-c.result).Err()
}

func TestOverRealSockets(t *testing.T) {
	config := targetConfig(2)
	remote := startTarget(t, config)
	_, port, _ := net.SplitHostPort(remote.Address())
	f := startFabric(t, Config{}, patient)
	v, err := f.Attach(t.Context(), Spec{ID: volumeID(2), HostNQN: hostNQN, Discovery: []Endpoint{{Address: "localhost:" + port, Source: "127.0.0.2"}}})
	must(t, err)
	data, back := bytes.Repeat([]byte("12345678"), bdev.MaxTransferBytes/8), make([]byte, bdev.MaxTransferBytes)
	writer, reader := newClient(v, 0), newClient(v, 1)
	must(t, writer.do(bdev.OpWrite, 3, data))
	must(t, writer.do(bdev.OpFlush, 0, nil))
	must(t, reader.do(bdev.OpRead, 3, back))
	if !bytes.Equal(back, data) || !bytes.Equal(remote.Stored(2, 3*4096, len(data)), data) {
		t.Error("the data differs")
	}

	must(t, remote.Subsystem.RemoveNamespace(2))
	eventually(t, "the path to be refused", func() bool { return v.Status().Paths[0].State == PathRefused })
	replacement, err := bdev.NewMemory(4096, 1024)
	must(t, err)
	must(t, remote.Subsystem.AddNamespace(3, volumeID(2), replacement))
	must(t, reader.do(bdev.OpRead, 1000, back[:4096]))
	if v.Info().Blocks != 1024 || v.Identity().NSID != 3 {
		t.Errorf("identity is %+v", v.Identity())
	}
	must(t, v.Close(t.Context()))
}
