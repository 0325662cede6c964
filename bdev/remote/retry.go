package remote

import (
	"time"

	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/tcp"
)

const (
	// maxDigestRetries is how often a request is sent again after a bad data digest.
	maxDigestRetries = 3

	// If the target names no delay, the wait doubles between these two.
	firstRetryDelay   = 10 * time.Millisecond
	longestRetryDelay = 500 * time.Millisecond
	// backOffBudget bounds the sum of those waits. Some targets set DNR on no error, and hosts multiply this time by
	// their own retries.
	backOffBudget = 5 * time.Second
)

// recover deals with a command that did not succeed.
func (t *task) recover(from *route, result tcp.Result) {
	counters, code := &t.channel.volume.counters, result.Status.Code()
	final := result.Status&nvme.DoNotRetry != 0
	failure := code | result.Status&nvme.DoNotRetry // The other flags refer to the target's own logs and delays.
	delay := from.session.retryDelay(result.Status)
	switch {
	case result.Outcome == tcp.NotSent, result.Outcome == tcp.Unknown: // The session is suspended already.
	case code.IsPathError(), code == nvme.InvalidNamespace: // Neither DNR nor the delay speaks for another path.
		from.requestRevalidation()
		delay = 0
	case code == nvme.InvalidField && !t.revalidated: // This is also how a target says that the namespace has gone.
		t.revalidated = true
		from.requestRevalidation()
	case code == nvme.TransientTransportError:
		counters.digestErrors.Add(1)
		if t.digestRetries++; final || t.digestRetries > maxDigestRetries {
			t.finish(failure)
			return
		}
	case code == nvme.ReservationConflict && t.channel.volume.keeper != nil && t.backedOff < backOffBudget:
		from.unconfirmed.Store(1) // The keeper finds out whether the volume is lost.
		t.channel.volume.keeper.work.raise()
		delay = t.backOff()
	case code == nvme.ReservationConflict && t.channel.volume.sharing != nil:
		t.finish(code | nvme.DoNotRetry)
		return
	case final:
		t.finish(failure)
		return
	case isRouteError(code):
		from.requestRevalidation()
	case delay > 0:
	case isVerdict(code) || t.backedOff >= backOffBudget:
		t.finish(failure)
		return
	default:
		delay = t.backOff()
	}
	counters.retries.Add(1)
	t.flushedUpTo = 0
	if delay == 0 {
		t.advance()
		return
	}
	t.failure = failure
	t.retryTimer.Reset(delay)
}

func (t *task) backOff() time.Duration {
	delay := min(t.backedOff+firstRetryDelay, longestRetryDelay)
	t.backedOff += delay
	return delay
}

// isRouteError reports whether a status points to the path or the namespace, and not to the command
// (NVMe 1.4, 4.6.1).
func isRouteError(code nvme.Status) bool {
	switch code {
	case nvme.InvalidNamespace, nvme.NamespaceNotReady, nvme.CommandInterrupted,
		nvme.AbortRequested, nvme.AbortedSQDeletion, nvme.KeepAliveExpired:
		return true
	default:
		return code.IsPathError()
	}
}

// isVerdict reports whether a status refuses the command itself, so that waiting cannot help even without DNR.
func isVerdict(code nvme.Status) bool {
	switch code {
	case nvme.InvalidOpcode, nvme.InvalidField, nvme.LBAOutOfRange, nvme.NamespaceWriteProtected, nvme.ReservationConflict:
		return true
	default:
		return false
	}
}

// retryDelay is the CRDT that a status's CRD field selects, or zero (NVMe 1.4, 4.6.1 and 5.15.2.2).
func (s *session) retryDelay(status nvme.Status) time.Duration {
	const crdShift, crdMask, unit = 11, 3, 100 * time.Millisecond
	crd := status >> crdShift & crdMask
	if crd == 0 || status&nvme.DoNotRetry != 0 {
		return 0
	}
	return time.Duration(s.controller.Info().Identify.CRDT[crd-1]) * unit
}
