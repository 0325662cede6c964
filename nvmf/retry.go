package nvmf

import (
	"math"
	"time"

	"github.com/npid-project/npid/nvme"
)

const (
	retryDelayUnit  = 100 * time.Millisecond // of CRDT (NVMe 1.4, 5.15.2.2)
	retryDelayShift = 11                     // CRD, in a status (NVMe 1.4, 4.6.1)
)

// retryDelays are CRDT1 to CRDT3.
type retryDelays [3]uint16

// splitRetryTime shares total among the five retries that Linux makes. The first two delays
// are short, so that a short outage costs little, and the last is used three times.
func splitRetryTime(total time.Duration) (delays retryDelays) {
	for i, percent := range [...]time.Duration{1, 9, 30} {
		delays[i] = uint16(min((max(total, 0)/100*percent+retryDelayUnit-1)/retryDelayUnit, math.MaxUint16))
	}
	return delays
}

// isOutage reports whether a status says that the volume cannot be reached for now.
func isOutage(status nvme.Status) bool {
	code := status.Code()
	return status&nvme.DoNotRetry == 0 && (code == nvme.NamespaceNotReady || code == nvme.CommandInterrupted || code.IsPathError())
}

// withRetryDelay adds a delay to the status of an outage. A retry looks like a new
// command, so the age of the outage tells which delays the host has waited already.
func (c *Controller) withRetryDelay(status nvme.Status, ns *namespace, now time.Duration) nvme.Status {
	if !isOutage(status) || !c.delaysRetries.Load() {
		return status
	}
	ns.failingSince.CompareAndSwap(0, int64(max(now, 1)))
	age, level := now-time.Duration(ns.failingSince.Load()), nvme.Status(1)
	for _, delay := range c.retryDelays[:2] {
		if age -= time.Duration(delay) * retryDelayUnit; age >= 0 {
			level++
		}
	}
	return status | level<<retryDelayShift
}
