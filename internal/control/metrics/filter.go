package metrics

import "github.com/npid-project/npid/internal/portfilter"

var (
	filterAttached = describe("port_filter_attached", "interface", "1 while a storage port that should be filtered is.")
	filterDrops    = describe("port_filter_dropped_packets_total", "interface", "Packets that a storage port's filter has dropped.")
)

// WatchFilter has each scrape call read.
func (r *Registry) WatchFilter(read func() []portfilter.Status) {
	r.few.MustRegister(collector(func(s scrape) {
		for _, port := range read() {
			s.gauge(filterAttached, one(port.Attached), port.Interface)
			s.counter(filterDrops, float64(port.Dropped), port.Interface)
		}
	}))
}
