package metrics

// Job is a volume's rekey or move.
type Job struct {
	Kind, State           string
	DoneBytes, TotalBytes uint64
}

var (
	jobStates = []string{"running", "paused", "retrying"}

	jobState = describe("volume_job_state", "device volume kind state", "1 for the state that the volume's rekey or move is in.")
	jobDone  = describe("volume_job_done_bytes", "device volume kind", "How far the rekey or move has come.")
	jobSize  = describe("volume_job_size_bytes", "device volume kind", "How far it has to go in all.")
)

func (s scrape) job(j *Job, labels ...string) {
	if j == nil {
		return
	}
	labels = append(labels[:len(labels):len(labels)], j.Kind)
	s.state(jobState, jobStates, j.State, labels...)
	s.gauge(jobDone, float64(j.DoneBytes), labels...)
	s.gauge(jobSize, float64(j.TotalBytes), labels...)
}
