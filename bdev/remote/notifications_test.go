package remote

import (
	"testing"
	"time"
)

func TestEachNotificationIsPassedOnOnce(t *testing.T) {
	var e echoes
	a, b, now := new(route), new(route), time.Now()
	for i, step := range []struct {
		from  *route
		after time.Duration
		isNew bool
	}{{a, 0, true}, {b, 0, false}, {b, 0, true}, {b, 0, true}, {a, time.Second, false}, {a, 2 * echoTime, true}, {b, 0, false}} {
		if now = now.Add(step.after); e.isNew(step.from, now) != step.isNew {
			t.Errorf("step %d: want new to be %v", i, step.isNew)
		}
	}
}
