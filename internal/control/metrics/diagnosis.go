package metrics

import "github.com/npid-project/npid/bdev/remote"

var (
	volumeInFlight  = describe("volume_commands_in_flight", "device volume", "The host's commands that are not complete.")
	volumeOldest    = describe("volume_oldest_command_seconds", "device volume", "The age of the oldest of them.")
	volumeAwaitsKey = describe("volume_awaits_key_service", "device volume", "1 while the volume is locked because its key service has not given its key.")

	pathOperations    = describe("path_operations_total", "device volume path", "Reads and writes that succeeded on the path.")
	pathBytes         = describe("path_bytes_total", "device volume path", "Their bytes.")
	pathSeconds       = describe("path_target_seconds_total", "device volume path", "The sum of their latencies.")
	pathLatency       = describe("path_latency_seconds", "device volume path", "The recent mean latency, or for how long the path has owed an answer.")
	pathInUse         = describe("path_in_use", "device volume path", "1 if the path had a read or write in the last two seconds.")
	pathSlow          = describe("path_slow", "device volume path", "1 if the path is slow or hung, and another may be much faster.")
	pathAuthenticated = describe("path_authenticated", "device volume path", "1 if the target asked for DH-HMAC-CHAP, and that succeeded.")
)

func (s scrape) waiting(v Volume, labels ...string) {
	s.gauge(volumeOldest, v.Oldest.Seconds(), labels...)
	if v.InFlight > 0 || !s.brief {
		s.gauge(volumeInFlight, float64(v.InFlight), labels...)
	}
	if v.AwaitsKeyService || !s.brief {
		s.gauge(volumeAwaitsKey, one(v.AwaitsKeyService), labels...)
	}
}

func (s scrape) traffic(path remote.PathStatus, labels ...string) {
	t := path.Traffic
	if t.Slow || !s.brief {
		s.gauge(pathSlow, one(t.Slow), labels...)
	}
	if s.brief {
		return
	}
	s.counter(pathOperations, float64(t.Commands), labels...)
	s.counter(pathBytes, float64(t.Bytes), labels...)
	s.counter(pathSeconds, t.Time.Seconds(), labels...)
	s.gauge(pathLatency, t.Latency.Seconds(), labels...)
	s.gauge(pathInUse, one(t.InUse), labels...)
	s.gauge(pathAuthenticated, one(path.Negotiated.Authenticated), labels...)
}
