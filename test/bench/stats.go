package main

import (
	"math"
	"slices"
	"time"
)

// sample is the outcome of one run.
type sample struct {
	iops                 float64
	mean, p50, p99, p999 time.Duration
	residentBytes        int
	scrapeBytes          int64

	// These include the warm-up.
	completed               int
	elapsed, busy, loadBusy time.Duration
	cpu                     time.Duration
	traps, interrupts       uint64
	syscalls, polls         uint64 // The first includes the second.
}

func (s *sample) score(w *workload) {
	s.completed = w.completed
	if len(w.latencies) == 0 {
		return
	}
	slices.Sort(w.latencies)
	var sum time.Duration
	for _, latency := range w.latencies {
		sum += latency
	}
	s.iops, s.mean = float64(w.measured)/(w.until-w.from).Seconds(), sum/time.Duration(len(w.latencies))
	s.p50, s.p99, s.p999 = percentile(w.latencies, 500), percentile(w.latencies, 990), percentile(w.latencies, 999)
}

// percentile returns the least of the sorted values that the given thousandths of them do not exceed.
func percentile(sorted []time.Duration, thousandths int) time.Duration {
	return sorted[(len(sorted)*thousandths+999)/1000-1]
}

// figures sums up one contender's runs. Rates and latencies are medians over them; busy times are totals.
type figures struct {
	Name        string  `json:"name"`
	IOPS        float64 `json:"iops"`
	MinIOPS     float64 `json:"min_iops"`
	MaxIOPS     float64 `json:"max_iops"`
	Mean        float64 `json:"mean_us"`
	P50         float64 `json:"p50_us"`
	P99         float64 `json:"p99_us"`
	P999        float64 `json:"p99_9_us"`
	Busy        float64 `json:"busy_percent"`
	BusyPerIO   float64 `json:"busy_us_per_io"`
	LoadBusy    float64 `json:"load_busy_percent"`
	ResidentMiB float64 `json:"max_resident_mib"`
	CPU         float64 `json:"cpu_percent"`
	// LoadLimited says that the load's CPU was nearly full, so the program might have done more.
	LoadLimited bool `json:"load_limited"`

	Traps      float64  `json:"trapped_doorbells_per_io"`
	Interrupts float64  `json:"interrupts_per_io"`
	Syscalls   *float64 `json:"syscalls_per_io"` // but for Polls; null if they cannot be counted
	Polls      *float64 `json:"epoll_waits_per_io"`

	ScrapeMB  float64 `json:"scrape_mb,omitempty"`
	ScrapeCPU float64 `json:"scrape_cpu_seconds,omitempty"`

	Paired *ratios `json:"npid_over_this,omitempty"`
}

// loadLimitPercent is how busy the load must be to count as a limit.
const loadLimitPercent = 90

// ratios are npid's figures over another contender's. Each is the median over pairs of adjacent runs,
// so that a change in the machine's speed cancels.
type ratios struct {
	IOPS      float64 `json:"iops"`
	P99       float64 `json:"p99"`
	BusyPerIO float64 `json:"busy_per_io"`
}

func compare(ours, theirs []sample) *ratios {
	paired := func(value func(sample) float64) float64 {
		var each []float64
		for run := range ours {
			each = append(each, ratio(value(ours[run]), value(theirs[run])))
		}
		return middle(each)
	}
	return &ratios{
		IOPS:      paired(func(s sample) float64 { return s.iops }),
		P99:       paired(func(s sample) float64 { return float64(s.p99) }),
		BusyPerIO: paired(func(s sample) float64 { return ratio(float64(s.busy), float64(s.completed)) }),
	}
}

// middle returns the median.
func middle(values []float64) float64 {
	slices.Sort(values)
	return round((values[(len(values)-1)/2] + values[len(values)/2]) / 2)
}

func (s *sample) perIO(count uint64) float64 {
	return math.Round(1000*ratio(float64(count), float64(s.completed))) / 1000
}

func (f *figures) addSyscalls(counted sample) {
	if counted.syscalls > 0 {
		f.Syscalls, f.Polls = new(counted.perIO(counted.syscalls-min(counted.polls, counted.syscalls))), new(counted.perIO(counted.polls))
	}
}

func summarize(name string, samples []sample) figures {
	sorted := func(value func(sample) float64) (values []float64) {
		for _, s := range samples {
			values = append(values, value(s))
		}
		slices.Sort(values)
		return values
	}
	median := func(value func(sample) float64) float64 {
		return middle(sorted(value))
	}
	var total sample
	for _, s := range samples {
		total.completed += s.completed
		total.elapsed += s.elapsed
		total.busy += s.busy
		total.loadBusy += s.loadBusy
		total.cpu += s.cpu
		total.traps += s.traps
		total.interrupts += s.interrupts
	}
	iops := func(s sample) float64 { return s.iops }
	f := figures{
		Name: name, IOPS: math.Round(median(iops)),
		MinIOPS: math.Round(slices.Min(sorted(iops))), MaxIOPS: math.Round(slices.Max(sorted(iops))),
		Mean:        median(func(s sample) float64 { return microseconds(s.mean) }),
		P50:         median(func(s sample) float64 { return microseconds(s.p50) }),
		P99:         median(func(s sample) float64 { return microseconds(s.p99) }),
		P999:        median(func(s sample) float64 { return microseconds(s.p999) }),
		Busy:        round(100 * ratio(float64(total.busy), float64(total.elapsed))),
		BusyPerIO:   round(ratio(microseconds(total.busy), float64(total.completed))),
		LoadBusy:    round(100 * ratio(float64(total.loadBusy), float64(total.elapsed))),
		ResidentMiB: round(slices.Max(sorted(func(s sample) float64 { return float64(s.residentBytes) / (1 << 20) }))),
		CPU:         round(100 * ratio(float64(total.cpu), float64(total.elapsed))),
		Traps:       total.perIO(total.traps), Interrupts: total.perIO(total.interrupts),
	}
	f.LoadLimited = f.LoadBusy >= loadLimitPercent
	if samples[0].scrapeBytes > 0 {
		f.ScrapeMB = median(func(s sample) float64 { return float64(s.scrapeBytes) / 1e6 })
		f.ScrapeCPU = median(func(s sample) float64 { return s.cpu.Seconds() })
	}
	return f
}

func microseconds(d time.Duration) float64 { return float64(d) / float64(time.Microsecond) }

func round(x float64) float64 { return math.Round(100*x) / 100 }

// ratio is zero where there is nothing to divide by.
func ratio(x, y float64) float64 {
	if y == 0 {
		return 0
	}
	return x / y
}
