package lookaside_test

import (
	"bytes"
	"context"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/accel/acceltest"
	"github.com/npid-project/npid/accel/lookaside"
	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/crypto"
	"github.com/npid-project/npid/internal/pollertest"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func newEngine(t *testing.T, workers int) *lookaside.Engine {
	e := must(lookaside.New(lookaside.Config{Workers: workers}))
	t.Cleanup(e.Close)
	return e
}

func TestConformance(t *testing.T) {
	t.Run("three workers", func(t *testing.T) { acceltest.Run(t, newEngine(t, 3)) })
	t.Run("unthreaded", func(t *testing.T) { acceltest.Run(t, lookaside.Unthreaded()) })
}

func TestNewRefusesBadConfigurations(t *testing.T) {
	for _, config := range []lookaside.Config{{Workers: -1}, {CPUs: []int{-1}}, {CPUs: []int{1 << 20}}} {
		if _, err := lookaside.New(config); err == nil {
			t.Errorf("accepted %+v", config)
		}
	}
}

const (
	blockBytes   = 4096
	streamBlocks = 16
)

// stream writes fresh data to its own blocks and reads it back, until it is told to stop.
type stream struct {
	t             *testing.T
	poller        *poller.Poller
	channel       bdev.Channel
	random        *rand.ChaCha8
	request       bdev.Request
	region        accel.Region
	written, read [streamBlocks * blockBytes]byte
	again         func()
	stop          *bool
	verified      chan<- struct{}
	stopped       chan<- struct{}
}

func (s *stream) submit(op bdev.Op, memory []byte) {
	s.request.Op, s.region.Bytes = op, memory[:s.request.Blocks*blockBytes]
	s.request.Data.Begin(s.poller.Accel(), len(s.region.Bytes))
	s.request.Data.AppendCopy(&s.region)
	s.channel.Submit(&s.request)
}

func (s *stream) write() {
	if *s.stop {
		s.stopped <- struct{}{}
		return
	}
	s.request.Blocks = 1 + uint32(s.random.Uint64()%streamBlocks)
	must(s.random.Read(s.written[:s.request.Blocks*blockBytes]))
	s.submit(bdev.OpWrite, s.written[:])
}

func (s *stream) done(status nvme.Status) {
	if status != nvme.Success {
		s.t.Errorf("LBA %d: %v", s.request.LBA, status)
	}
	if s.request.Op == bdev.OpWrite {
		s.submit(bdev.OpRead, s.read[:])
		return
	}
	if !bytes.Equal(s.region.Bytes, s.written[:len(s.region.Bytes)]) {
		s.t.Errorf("LBA %d read back wrong", s.request.LBA)
	}
	select {
	case s.verified <- struct{}{}:
	default:
	}
	s.poller.Post(s.again)
}

func await(t *testing.T, events <-chan struct{}, what string) {
	t.Helper()
	select {
	case <-events:
	case <-time.After(time.Minute):
		t.Fatal("timed out waiting for " + what)
	}
}

func TestAHundredSwitchesUnderVerifiedIO(t *testing.T) {
	const streams = 8
	engine, p := newEngine(t, 2), pollertest.Start(t, 1)[0]
	key := must(crypto.NewKey(bytes.Repeat([]byte{1}, 32), bytes.Repeat([]byte{2}, 32)))
	device := must(crypto.NewDevice(must(bdev.NewMemory(blockBytes, streams*streamBlocks)), key, crypto.Plain64))
	verified, stopped, stop := make(chan struct{}), make(chan struct{}, streams), false
	p.Call(func() {
		channel := device.Open(p)
		for i := range uint64(streams) {
			s := &stream{t: t, poller: p, channel: channel, random: rand.NewChaCha8([32]byte{byte(i)}), stop: &stop, verified: verified, stopped: stopped}
			s.request.LBA, s.request.Done, s.again = i*streamBlocks, s.done, s.write
			s.write()
		}
	})
	for i := range 100 {
		await(t, verified, "I/O after a switch")
		p.Call(func() {
			driver, threshold := []accel.Driver{engine, accel.Inline()}[i%2], i%3*4*blockBytes
			if err := p.Accel().Switch(driver, threshold); err != nil {
				t.Error(err)
			}
		})
	}

	// An engine that closes under load strands nothing either.
	p.Call(func() {
		if stats := p.Accel().Stats(); stats[0].Sequences == 0 || stats[1].Sequences == 0 {
			t.Errorf("only one driver ran: %+v", stats)
		}
		if err := p.Accel().Switch(engine, 0); err != nil {
			t.Error(err)
		}
	})
	await(t, verified, "I/O on the engine")
	engine.Close()
	await(t, verified, "I/O after the engine closed")

	p.Call(func() { stop = true })
	for range streams {
		await(t, stopped, "every request to complete")
	}
	if err := device.Close(context.Background()); err != nil {
		t.Error(err)
	}
}
