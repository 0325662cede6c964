package remote

import (
	"slices"
	"testing"
	"time"

	"github.com/npid-project/npid/nvme"
)

func TestRetries(t *testing.T) {
	const secondDelay, second = 2 << 11, time.Second // CRD 2 selects 700 ms below.
	const hostBehavior = 0x16
	for name, c := range map[string]struct {
		status   nvme.Status
		lasts    time.Duration
		want     nvme.Status
		took     time.Duration
		commands int
	}{
		"the target's delay":        {nvme.InternalError | secondDelay, 2 * second, nvme.Success, 2100 * time.Millisecond, 4},
		"interrupted, with a delay": {nvme.CommandInterrupted | secondDelay, 2 * second, nvme.Success, 2100 * time.Millisecond, 4},
		"no delay":                  {nvme.InternalError, 2 * second, nvme.Success, 2 * second, 10},
		"a delay of zero":           {nvme.InternalError | 1<<11, 2 * second, nvme.Success, 2 * second, 10},
		"DNR":                       {nvme.InternalError | nvme.DoNotRetry | secondDelay, second, nvme.InternalError | nvme.DoNotRetry, 0, 1},
		"not ready, with DNR":       {nvme.NamespaceNotReady | nvme.DoNotRetry, second, nvme.NamespaceNotReady | nvme.DoNotRetry, 0, 1},
		"a bad command":             {nvme.LBAOutOfRange, second, nvme.LBAOutOfRange, 0, 1},
		"no delay, for good":        {nvme.UnrecoveredReadError, time.Hour, nvme.UnrecoveredReadError, backOffBudget, 16},
		"a delay, for good":         {nvme.InternalError | secondDelay, time.Hour, nvme.InternalError, DefaultIOTimeout, 39},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, func(t *testing.T, w *world) {
				p := w.newPort()
				p.identify = func(id *nvme.IdentifyController) { id.CRDT = [3]uint16{0, 7, 50} }
				d := w.attach(directSpec(p))
				if !slices.ContainsFunc(p.admin, func(c nvme.Command) bool { return c.Opcode == nvme.AdminSetFeatures && c.CDW10 == hostBehavior }) {
					t.Error("the target was not told that it may name delays")
				}
				end := time.Now().Add(c.lasts)
				p.intercept = func(command *simCommand) {
					if time.Now().Before(end) {
						command.status = c.status
					}
				}
				d.expect(d.start(write(0, 1, 'a')), c.want, c.took, c.took+longestRetryDelay)
				if w.run(second); len(p.io) != c.commands {
					t.Errorf("%d commands, want %d", len(p.io), c.commands)
				}
			})
		})
	}
}

func TestRequestKeepsItsOwnDeadlineAndCountsItsTimeAtTheTarget(t *testing.T) {
	simulate(t, func(t *testing.T, w *world) {
		p := w.newPort()
		d := w.attach(directSpec(p))
		p.intercept = landsAfter(2 * time.Second)
		resume := d.Pause()
		patient, hurried := d.start(read(0, 1)), read(0, 1)
		hurried.Deadline = w.pollers[0].Clock() + time.Second
		d.expect(d.start(hurried), nvme.NamespaceNotReady, time.Second, time.Second+tick)
		resume()
		d.expect(patient, nvme.Success, 3*time.Second, 3*time.Second+slack)
		if hurried.AtTarget != 0 || patient.AtTarget != 2*time.Second {
			t.Errorf("the times at the target are %v and %v", hurried.AtTarget, patient.AtTarget)
		}
	})
}
