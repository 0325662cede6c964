package report

import (
	"fmt"
	"time"

	"github.com/npid-project/npid/internal/host/workload"
)

// Perf is the result of a timed load, with its shape.
type Perf struct {
	Pattern string `json:"pattern"`
	IOBytes int    `json:"io_bytes"`
	Queues  int    `json:"queues"`
	Depth   int    `json:"depth"`
	workload.PerfResult
}

func (p Perf) rows() []row {
	l := p.Latency
	return []row{
		{"Load", fmt.Sprintf("%s, %s, depth %d, queues %d", p.Pattern, Bytes(float64(p.IOBytes)), p.Depth, p.Queues)},
		{"Commands", fmt.Sprintf("%d reads and %d writes in %v", p.Reads, p.Writes, p.Elapsed.Round(time.Millisecond))},
		{"Rate", rate(p.IOPS, p.BytesPerSecond)},
		{"Mean latency", micros(l.Mean)},
		{"p50", micros(l.P50)}, {"p90", micros(l.P90)}, {"p99", micros(l.P99)},
		{"p99.9", micros(l.P999)}, {"p99.99", micros(l.P9999)}, {"Longest", micros(l.Max)},
	}
}

// Progress is one line on a load that is running.
func Progress(p workload.Progress) string {
	return fmt.Sprintf("%4.0fs  %s", p.Elapsed.Seconds(), rate(p.IOPS, p.BytesPerSecond))
}

func rate(iops, bytesPerSecond float64) string {
	return fmt.Sprintf("%.0f IOPS, %s/s", iops, Bytes(bytesPerSecond))
}

func micros(d time.Duration) string {
	return fmt.Sprintf("%.1f µs", float64(d)/float64(time.Microsecond))
}

// Verify is the result of a load that checks its data.
type Verify struct {
	Passed bool   `json:"passed"`
	Seed   uint64 `json:"seed"`
	workload.VerifyStats
}

func (v Verify) rows() []row {
	result := "FAILED"
	if v.Passed {
		result = "passed"
	}
	return []row{
		{"Result", result}, {"Seed", v.Seed},
		{"Writes", fmt.Sprintf("%d (%s)", v.Writes, Bytes(float64(v.BytesWritten)))},
		{"Reads", fmt.Sprintf("%d (%s)", v.Reads, Bytes(float64(v.BytesRead)))},
		{"Flushes", v.Flushes}, {"Failed commands", v.Failures},
		{"Blocks checked", v.BlocksChecked}, {"Longest command", v.MaxLatency.Round(time.Microsecond)},
	}
}
