package supervise

import (
	"errors"
	"testing"
	"time"
)

func TestOnlyChildrenThatKeepFailingAreDelayed(t *testing.T) {
	failed := errors.New("status 2")
	for name, c := range map[string]struct {
		last, lived time.Duration
		ready       bool
		exit        error
		want        time.Duration
	}{
		"restart":             {last: time.Second, ready: true},
		"killed":              {last: time.Second, ready: true, exit: errSignal},
		"panic after a while": {last: time.Second, lived: time.Hour, ready: true, exit: failed},
		"panic at once":       {ready: true, exit: failed, want: firstDelay},
		"panic again":         {last: firstDelay, ready: true, exit: failed, want: 2 * firstDelay},
		"never ready":         {last: maxDelay, lived: time.Hour, exit: failed, want: maxDelay},
	} {
		if got := nextDelay(c.last, c.ready, c.lived, c.exit); got != c.want {
			t.Errorf("%s: waits %v, want %v", name, got, c.want)
		}
	}
}
