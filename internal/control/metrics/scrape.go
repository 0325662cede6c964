package metrics

import (
	"slices"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/npid-project/npid/bdev"
)

// family is a metric's name, with the names of its labels.
type family struct {
	name, help string
	labels     []string
	labelOrder []int // alphabetical, as they are shown
	desc       *prometheus.Desc
}

func describe(name, labels, help string) *family {
	f := &family{name: "npid_" + name, help: help, labels: strings.Fields(labels)}
	f.desc = prometheus.NewDesc(f.name, help, f.labels, nil)
	for _, label := range slices.Sorted(slices.Values(f.labels)) {
		f.labelOrder = append(f.labelOrder, slices.Index(f.labels, label))
	}
	return f
}

// sink takes a scrape's series.
type sink interface {
	value(f *family, kind prometheus.ValueType, value float64, labels []string)
	latency(f *family, stats *bdev.OperationStats, withBuckets bool, labels []string)
}

type scrape struct {
	sink
	brief bool // leave out the series that are many, or that follow from others
}

func (s scrape) gauge(f *family, value float64, labels ...string) {
	s.value(f, prometheus.GaugeValue, value, labels)
}

func (s scrape) counter(f *family, value float64, labels ...string) {
	s.value(f, prometheus.CounterValue, value, labels)
}

// state has a series for every state, of which the present one is 1. A brief scrape has only that one.
func (s scrape) state(f *family, states []string, present string, labels ...string) {
	for _, state := range states {
		if state == present || !s.brief {
			s.gauge(f, one(state == present), append(labels, state)...)
		}
	}
}

func one(when bool) float64 {
	if when {
		return 1
	}
	return 0
}

// collector describes nothing in advance, since that would take a scrape.
type collector func(scrape)

func (collector) Describe(chan<- *prometheus.Desc)       {}
func (c collector) Collect(out chan<- prometheus.Metric) { c(scrape{sink: librarySink(out)}) }

// librarySink hands series to the client library.
type librarySink chan<- prometheus.Metric

func (s librarySink) value(f *family, kind prometheus.ValueType, value float64, labels []string) {
	s <- prometheus.MustNewConstMetric(f.desc, kind, value, labels...)
}

func (s librarySink) latency(f *family, stats *bdev.OperationStats, withBuckets bool, labels []string) {
	if !withBuckets {
		s <- prometheus.MustNewConstSummary(f.desc, stats.Commands, stats.Time.Seconds(), nil, labels...)
		return
	}
	buckets, below := make(map[float64]uint64, bdev.LatencyBuckets), uint64(0)
	for bucket, count := range stats.Latency[:bdev.LatencyBuckets-1] {
		below += count
		buckets[bdev.LatencyBound(bucket).Seconds()] = below
	}
	s <- prometheus.MustNewConstHistogram(f.desc, stats.Commands, stats.Time.Seconds(), buckets, labels...)
}
