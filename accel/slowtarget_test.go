package accel_test

import (
	"bytes"
	"context"
	"testing"
	"time"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/accel/lookaside"
	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/bdev/remote"
	"github.com/npid-project/npid/crypto"
	"github.com/npid-project/npid/internal/pollertest"
	"github.com/npid-project/npid/internal/target"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

const (
	waitingReads = 1024
	readBytes    = bdev.MaxTransferBytes
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// slowVolume returns an encrypted volume, over NVMe/TCP on loopback, whose target answers 2,000 reads a second.
func slowVolume(t testing.TB, p *poller.Poller) bdev.Device {
	const nqn = "nqn.2026-01.io.npid:slow"
	id := [16]byte{1}
	server, err := target.Start(target.Config{Listen: []string{"127.0.0.1:0"}, NQN: nqn, Namespaces: []target.Namespace{{Bytes: 1 << 20}}})
	must(t, err)
	t.Cleanup(func() { must(t, server.Close()) })
	memory, err := bdev.NewMemory(pageBytes, readBytes/pageBytes)
	must(t, err)
	copy(memory.Bytes(), bytes.Repeat([]byte{1}, readBytes))
	limiter := bdev.NewLimiter()
	limiter.Set(bdev.Limits{ReadOps: 2000})
	must(t, server.Subsystem.AddNamespace(2, id, bdev.NewLimited(memory, limiter)))

	patient := remote.Settings{KeepAlive: 2 * time.Minute, AdminTimeout: time.Minute, CommandTimeout: time.Minute}
	fabric := remote.NewFabric(remote.Config{Pollers: []*poller.Poller{p}, Settings: func(remote.Target) remote.Settings { return patient }})
	t.Cleanup(fabric.Close)
	volume, err := fabric.Attach(context.Background(), remote.Spec{
		ID: id, HostNQN: "nqn.2026-01.io.npid:host", SubNQN: nqn, Paths: []remote.Endpoint{{Address: server.Address()}}, IOTimeout: 5 * time.Minute,
	})
	must(t, err)
	key, err := crypto.NewKey(bytes.Repeat([]byte{1}, 32), bytes.Repeat([]byte{2}, 32))
	must(t, err)
	device, err := crypto.NewDevice(volume, key, crypto.Plain64)
	must(t, err)
	return device
}

// peakWhileReadsWait submits all the reads at once, and returns the most that the poller's pool held.
func peakWhileReadsWait(t testing.TB, driver accel.Driver) (peakBytes int) {
	p := pollertest.Start(t, 1)[0]
	p.Call(func() { _ = p.Accel().Switch(driver, 0) }) // Neither driver can fail to open.
	device, host := slowVolume(t, p), make([]byte, waitingReads*readBytes)
	statuses := make(chan nvme.Status, waitingReads)
	var channel bdev.Channel
	p.Call(func() {
		channel = device.Open(p)
		for i := range waitingReads {
			r := &bdev.Request{Op: bdev.OpRead, Blocks: readBytes / pageBytes, Done: func(s nvme.Status) { statuses <- s }}
			r.Data.Begin(p.Accel(), readBytes)
			r.Data.AppendCopy(&accel.Region{Bytes: host[i*readBytes:][:readBytes]})
			channel.Submit(r)
		}
	})
	for range waitingReads {
		must(t, (<-statuses).Err())
	}
	p.Call(func() {
		peakBytes = p.Accel().Pool().Stats().PeakBytes
		channel.Close()
	})
	return peakBytes
}

func eachDriver(t testing.TB, run func(accel.Driver)) {
	engine, err := lookaside.New(lookaside.Config{})
	must(t, err)
	t.Cleanup(engine.Close)
	run(accel.Inline())
	run(engine)
}

func TestReadsWaitingOnASlowTargetHoldNoBuffers(t *testing.T) {
	if testing.Short() {
		t.Skip("moves 256 MiB")
	}
	eachDriver(t, func(driver accel.Driver) {
		if peak := peakWhileReadsWait(t, driver); peak > waitingReads*readBytes/32 {
			t.Errorf("%s: the pool held %d bytes", driver.Name(), peak)
		}
	})
}

// BenchmarkSlowTarget is the last workload of BenchmarkChaining on the real transport. Only its memory means anything.
func BenchmarkSlowTarget(b *testing.B) {
	eachDriver(b, func(driver accel.Driver) {
		b.Run(driver.Name(), func(b *testing.B) {
			peak := 0
			for b.Loop() {
				peak = max(peak, peakWhileReadsWait(b, driver))
			}
			b.ReportMetric(float64(peak), "peak-buffer-B")
		})
	})
}
