package workload_test

import (
	"bytes"
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/npid-project/npid/internal/host/hosttest"
	"github.com/npid-project/npid/internal/host/workload"
	"github.com/npid-project/npid/nvme"
)

const span = 64 << 10

var small = workload.VerifyOptions{Seed: 3, Commands: 100, Depth: 2, MaxIOBytes: 8192, Range: workload.Range{Length: span}}

func TestVerifierNamesEachKindOfDamage(t *testing.T) {
	const at, size = 5 * 512, 512
	for want, damage := range map[string]func(now, earlier []byte){
		"holds version ":         func(now, earlier []byte) { copy(now[at:][:size], earlier[at:]) },
		"of block 6":             func(now, _ []byte) { copy(now[at:][:size], now[at+size:]) },
		"damaged from byte 511":  func(now, _ []byte) { now[at+511] ^= 1 },
		"holds zeroes":           func(now, _ []byte) { clear(now[at:][:size]) },
		"data that no run wrote": func(now, _ []byte) { now[at] ^= 1 },
		"a run with seed 2":      func(now, _ []byte) { now[at+8] ^= 1 },
	} {
		ctx, c := t.Context(), hosttest.Start(t, hosttest.Config{}).Open()
		disk, err := c.OpenDisk(ctx, 0)
		hosttest.Must(t, err)
		v, earlier, now := workload.NewVerifier(small), make([]byte, span), make([]byte, span)
		for _, snapshot := range [][]byte{earlier, now} {
			for before := bytes.Clone(earlier[at:][:size]); zeroOr(snapshot[at:][:size], before) || zeroOr(snapshot[at+size:][:size], nil); {
				hosttest.Must(t, v.Run(ctx, c))
				hosttest.Must(t, disk.ReadAt(ctx, snapshot, 0))
			}
		}
		hosttest.Must(t, v.Check(ctx, c))
		damage(now, earlier)
		hosttest.Must(t, disk.WriteAt(ctx, now, 0))
		if err := v.Check(ctx, c); !errors.Is(err, workload.ErrCorrupt) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

// zeroOr reports whether a block is unwritten, or the same as other.
func zeroOr(block, other []byte) bool { return block[0] == 0 || bytes.Equal(block, other) }

func TestFailedWritesMayOrMayNotLand(t *testing.T) {
	drive := hosttest.Start(t, hosttest.Config{})
	c, tolerant := drive.Open(), small
	tolerant.TolerateFailures = true
	v := workload.NewVerifier(tolerant)
	hosttest.Must(t, v.Run(t.Context(), c))
	drive.Gate.Fail(nvme.WriteFault)
	hosttest.Must(t, v.Run(t.Context(), c))
	if v.Stats().Failures != small.Commands || v.Check(t.Context(), c) == nil {
		t.Errorf("failures went unnoticed: %+v", v.Stats())
	}
	if _, err := workload.Verify(t.Context(), c, small); !errors.As(err, new(nvme.StatusError)) {
		t.Errorf("a strict run gave %v", err)
	}
	drive.Gate.Fail(nvme.Success)
	hosttest.Must(t, v.Check(t.Context(), c))
}

func TestPerfCountsWhatTheControllerCounts(t *testing.T) {
	c := hosttest.Start(t, hosttest.Config{Way: hosttest.Mapped}).Open()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	result, err := workload.Perf(ctx, c, workload.PerfOptions{
		WritePercent: 50, Queues: 2, Sequential: true, Spin: true, Range: workload.Range{Offset: span, Length: span},
		ProgressInterval: time.Millisecond, Progress: func(p workload.Progress) {
			if p.IOs > 500 {
				cancel()
			}
		},
	})
	hosttest.Must(t, err)
	log, err := c.SMART(t.Context())
	hosttest.Must(t, err)
	if result.Reads == 0 || result.Writes == 0 || result.Reads != log.HostReads.Low || result.Writes != log.HostWrites.Low {
		t.Errorf("got %+v, and the controller counts %d reads and %d writes", result, log.HostReads.Low, log.HostWrites.Low)
	}
	if l := result.Latency; l.P50 <= 0 || l.P50 > l.P99 || l.P99 > l.Max || l.Max > result.Elapsed {
		t.Errorf("latencies are %+v", l)
	}
	hosttest.Must(t, workload.CheckScratch(t.Context(), c, 0, workload.Range{}))
}
