// Package pollertest starts pollers for tests.
package pollertest

import (
	"testing"

	"github.com/npid-project/npid/internal/poller"
)

// Start returns count running pollers, which stop when the test ends.
func Start(t testing.TB, count int) []*poller.Poller {
	t.Helper()
	pollers := make([]*poller.Poller, count)
	for i := range pollers {
		p, err := poller.Start(poller.Config{Index: i})
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(p.Stop)
		pollers[i] = p
	}
	return pollers
}
