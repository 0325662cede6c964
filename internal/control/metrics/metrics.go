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
	Labels      map[string]string
}

// Host is what a device's front end counts of its host.
type Host struct {
	Queues, InFlight                       int
	Interrupts, Resets, Failures, Replayed uint64
	Lost, Migrating                        bool
}

// Volume is one volume's counters.
type Volume struct {
	ID, State  string
	Bytes      uint64
	Commands   *bdev.Stats        // nil while no host can see it
	Offloads   *bdev.OffloadStats // likewise
	Fabric     remote.Status
	Job        *Job // nil without a rekey or move
	Labels     map[string]string
	Throttling bdev.LimiterStats // by its own limits, or by its device's

	InFlight         int
	Oldest           time.Duration
	AwaitsKeyService bool
}

// Registry is all of a daemon's metrics.
type Registry struct {
	prometheus.Gatherer
	few         *prometheus.Registry // the series whose number does not grow with the volumes
	dataPath    collector            // the others
	calls       *prometheus.CounterVec
	callSeconds *prometheus.HistogramVec
}

// New returns a registry that reads devices and pollers at each scrape.
func New(devices func() []Device, pollers func() []datapath.PollerStats) *Registry {
	registry := prometheus.NewRegistry()
	r := &Registry{
		few: registry,
		dataPath: func(s scrape) {
			s.gauge(buildInfo, 1, version.String(), xts.Implementation())
			s.devices(devices())
			s.pollers(pollers())
		},
		calls: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "npid_grpc_requests_total", Help: "gRPC calls that have ended.",
		}, []string{"service", "method", "code"}),
		callSeconds: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "npid_grpc_request_duration_seconds", Help: "How long unary gRPC calls took.",
			Buckets: prometheus.ExponentialBuckets(0.001, 4, 9),
		}, []string{"service", "method"}),
	}
	registry.MustRegister(r.calls, r.callSeconds, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	r.Gatherer = r.gatherer(false)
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
