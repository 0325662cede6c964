package npictl

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

const clearScreen = "\x1b[H\x1b[J"

func (a *app) statsFilter() operand {
	return operand{what: "a device or volume", optional: true, shortID: true, complete: a.completing(a.deviceNames, a.volumeIDs)}
}

func (a *app) readStats(ctx context.Context, only string) (*npidv1.GetStatsResponse, error) {
	request := &npidv1.GetStatsRequest{}
	request.Device, request.VolumeId = deviceOrVolume(only)
	return a.client.GetStats(ctx, request)
}

func (a *app) statsCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "stats [DEVICE|VOLUME]", Short: "Show each volume's counters since it was attached"}
	return a.leaf(cmd, a.statsFilter(), func(ctx context.Context, only string) error {
		reply, err := a.readStats(ctx, only)
		if err != nil {
			return err
		}
		return a.show(reply, func() {
			t := newTable("VOLUME", "DEVICE", "READS", "READ", "WRITES", "WRITTEN", "ERRORS", "BAD DIGESTS", "THROTTLED", "FENCED")
			for _, v := range reply.GetVolumes() {
				t.row(v.GetVolumeId(), v.GetDevice(), v.GetRead().GetOperations(), byteSize(v.GetRead().GetBytes()),
					v.GetWrite().GetOperations(), byteSize(v.GetWrite().GetBytes()), errorCount(v), v.GetDigestErrors(),
					v.GetThrottled(), v.GetFencedWrites())
			}
			t.print(a.stdout)
		})
	})
}

func (a *app) topCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "top [DEVICE|VOLUME]", Short: "Show live rates and latencies, busiest volume first"}
	interval := cmd.Flags().DurationP("interval", "i", time.Second, "time between updates")
	updates := cmd.Flags().UintP("count", "n", 0, "stop after this many updates")
	return a.leaf(cmd, a.statsFilter(), func(ctx context.Context, only string) error {
		if *interval < 10*time.Millisecond {
			return usagef("--interval must be at least 10ms")
		}
		err := a.top(ctx, only, *interval, *updates)
		if ctx.Err() != nil {
			return nil // an interrupt is the usual way out
		}
		return err
	})
}

func (a *app) top(ctx context.Context, only string, interval time.Duration, updates uint) error {
	before, err := a.readStats(ctx, only)
	if err != nil {
		return err
	}
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for n := uint(0); updates == 0 || n < updates; n++ {
		select {
		case <-ctx.Done():
			return nil
		case <-ticker.C:
		}
		after, err := a.readStats(ctx, only)
		if err != nil {
			return err
		}
		if err := a.printRates(ratesBetween(before, after)); err != nil {
			return err
		}
		before = after
	}
	return nil
}

// terminalRows is 0 if w is no terminal.
func terminalRows(w io.Writer) int {
	if file, ok := w.(*os.File); ok {
		if size, err := unix.IoctlGetWinsize(int(file.Fd()), unix.TIOCGWINSZ); err == nil {
			return int(size.Row)
		}
	}
	return 0
}

func (a *app) printRates(r rates) error {
	if a.json {
		return json.NewEncoder(a.stdout).Encode(r)
	}
	var frame bytes.Buffer // written at once, so that the screen does not flicker
	shown := len(r.Volumes)
	if rows := terminalRows(a.stdout); rows > 0 {
		const otherLines = 7
		shown = min(shown, max(rows-otherLines, 1))
		frame.WriteString(clearScreen)
	}
	writeTotals(&frame, r)
	t := newTable("VOLUME", "DEVICE", "READ/S", "MIB/S", "MEAN", "WRITE/S", "MIB/S", "MEAN", "P99", "IN FLIGHT", "OLDEST", "NOTE")
	for _, v := range r.Volumes[:shown] {
		shortID, _, _ := strings.Cut(v.ID, "-")
		t.row(shortID, v.Device,
			count(v.Read.IOPS), mebibytes(v.Read), latency(v.Read.MeanLatency),
			count(v.Write.IOPS), mebibytes(v.Write), latency(v.Write.MeanLatency),
			latency(max(v.Read.P99Latency, v.Write.P99Latency)), v.InFlight, latency(v.Oldest),
			list(when(v.Oldest >= stallTime, "stalled"), when(v.Errors > 0, plural(v.Errors, "error")), when(v.Throttled > 0, "throttled")))
	}
	t.print(&frame)
	if hidden := len(r.Volumes) - shown; hidden > 0 {
		fmt.Fprintf(&frame, "and %d more\n", hidden)
	}
	frame.WriteByte('\n')
	_, err := frame.WriteTo(a.stdout)
	return err
}

func mebibytes(o operationRates) string { return fmt.Sprintf("%.1f", o.BytesPerSecond/(1<<20)) }

func writeTotals(w io.Writer, r rates) {
	var iops, bytesPerSecond float64
	for _, v := range r.Volumes {
		iops += v.Read.IOPS + v.Write.IOPS
		bytesPerSecond += v.Read.BytesPerSecond + v.Write.BytesPerSecond
	}
	var busy []string
	var poolBytes, waits uint64
	for _, p := range r.Pollers {
		busy = append(busy, fmt.Sprintf("%.0f%%", 100*p.Busy))
		poolBytes, waits = poolBytes+p.PoolUsedBytes, waits+p.PoolWaits
	}
	fmt.Fprintf(w, "%s  %s, %s IOPS, %s/s\n", time.Now().Format(time.TimeOnly), plural(len(r.Volumes), "volume"), count(iops), byteSize(bytesPerSecond))
	fmt.Fprintf(w, "Pollers busy %s; %s\n\n", strings.Join(busy, " "), list(byteSize(poolBytes)+" of buffers in use", when(waits > 0, plural(waits, "wait"))))
}
