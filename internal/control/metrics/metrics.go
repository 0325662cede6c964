// Package metrics shows the daemon's counters to Prometheus.
//
// Nothing here is on the data path. Each scrape has the pollers copy their own
// plain counters and builds the series afresh, so a volume's series go when it does.
package metrics

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"

	"github.com/npid-project/npid/accel/xts"
	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/bdev/remote"
	"github.com/npid-project/npid/internal/control/datapath"
	"github.com/npid-project/npid/internal/version"
)

// Device is one device's counters.
type Device struct {
	Name, State string
	Host        Host
	Throttling  bdev.LimiterStats
	Volumes     []Volume
}

// Host is what a device's front end counts of its host.
type Host struct {
	Queues, InFlight                       int
	Interrupts, Resets, Failures, Replayed uint64
	Lost                                   bool
}

// Volume is one volume's counters.
type Volume struct {
	ID, State  string
	Bytes      uint64
	Commands   *bdev.Stats // nil while no host can see it
	Fabric     remote.Status
	Throttling bdev.LimiterStats
}

// Registry is all of a daemon's metrics.
type Registry struct {
	prometheus.Gatherer
	registerer  prometheus.Registerer
	calls       *prometheus.CounterVec
	callSeconds *prometheus.HistogramVec
}

// New returns a registry that reads devices and pollers at each scrape.
func New(devices func() []Device, pollers func() []datapath.PollerStats) *Registry {
	registry := prometheus.NewRegistry()
	r := &Registry{
		Gatherer: registry, registerer: registry,
		calls: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "npid_grpc_requests_total", Help: "gRPC calls that have ended.",
		}, []string{"service", "method", "code"}),
		callSeconds: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "npid_grpc_request_duration_seconds", Help: "How long unary gRPC calls took.",
			Buckets: prometheus.ExponentialBuckets(0.001, 4, 9),
		}, []string{"service", "method"}),
	}
	registry.MustRegister(
		r.calls, r.callSeconds, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}),
		collector(func(s scrape) {
			s.gauge(buildInfo, 1, version.String(), xts.Implementation())
			s.devices(devices())
			s.pollers(pollers())
		}))
	return r
}

// CountCall counts a gRPC call that has ended.
func (r *Registry) CountCall(service, method, code string) {
	r.calls.WithLabelValues(service, method, code).Inc()
}

// TimeCall records how long a unary call took.
func (r *Registry) TimeCall(service, method string, took time.Duration) {
	r.callSeconds.WithLabelValues(service, method).Observe(took.Seconds())
}

// collector describes nothing in advance, since that would take a scrape.
type collector func(scrape)

func (collector) Describe(chan<- *prometheus.Desc)       {}
func (c collector) Collect(out chan<- prometheus.Metric) { c(out) }

type scrape chan<- prometheus.Metric

func (s scrape) gauge(desc *prometheus.Desc, value float64, labels ...string) {
	s <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, labels...)
}

func (s scrape) counter(desc *prometheus.Desc, value float64, labels ...string) {
	s <- prometheus.MustNewConstMetric(desc, prometheus.CounterValue, value, labels...)
}

// state has a series for every state, of which the present one is 1.
func (s scrape) state(desc *prometheus.Desc, states []string, present string, labels ...string) {
	for _, state := range states {
		s.gauge(desc, one(state == present), append(labels, state)...)
	}
}

func one(when bool) float64 {
	if when {
		return 1
	}
	return 0
}
