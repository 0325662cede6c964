package metrics

var (
	configFallback = describe("config_fallback", "", "1 while the daemon runs on its last good configuration, because the new one cannot be used.")
	stateInMemory  = describe("state_in_memory", "", "1 while the daemon runs on a copy of its state, and refuses changes.")
	unknownOwners  = describe("unknown_handovers", "", "Devices and keys that were handed over, and that the state does not know.")
	droppedLines   = describe("log_dropped_lines_total", "", "Log lines that standard error did not take.")
)

// Daemon is how the daemon itself fares.
type Daemon struct {
	ConfigFallback, StateInMemory bool
	UnknownHandovers              int
	DroppedLogLines               uint64
}

// WatchDaemon has each scrape call read.
func (r *Registry) WatchDaemon(read func() Daemon) {
	r.few.MustRegister(collector(func(s scrape) {
		d := read()
		s.gauge(configFallback, one(d.ConfigFallback))
		s.gauge(stateInMemory, one(d.StateInMemory))
		s.gauge(unknownOwners, float64(d.UnknownHandovers))
		s.counter(droppedLines, float64(d.DroppedLogLines))
	}))
}
