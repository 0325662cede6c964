package poller

// IsDeferred reports whether the job is yet to run.
func (j *Job) IsDeferred() bool { return j.deferred }
