// Package pollertest starts pollers for tests.
package pollertest

import (
	"os"
	"testing"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/accel/lookaside"
	"github.com/npid-project/npid/poller"
)

// Start returns count running pollers, which stop when the test ends.
func Start(t testing.TB, count int) []*poller.Poller {
	t.Helper()
	driver := Driver(t)
	pollers := make([]*poller.Poller, count)
	for i := range pollers {
		p, err := poller.Start(poller.Config{Driver: driver, Index: i})
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(p.Stop)
		pollers[i] = p
	}
	return pollers
}

// Driver returns the accel driver that NPID_TEST_ACCEL names, inline by default, so that the same tests cover both.
func Driver(t testing.TB) accel.Driver {
	t.Helper()
	if !wantsLookaside(t) {
		return accel.Inline()
	}
	engine, err := lookaside.New(lookaside.Config{Workers: 2})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(engine.Close)
	return engine
}

// SteppedDriver is Driver for a poller that a test drives with Turn: its sequences complete by the next turn.
func SteppedDriver(t testing.TB) accel.Driver {
	t.Helper()
	if !wantsLookaside(t) {
		return accel.Inline()
	}
	return lookaside.Unthreaded()
}

func wantsLookaside(t testing.TB) bool {
	t.Helper()
	name := os.Getenv("NPID_TEST_ACCEL")
	if name != "" && name != "inline" && name != "lookaside" {
		t.Fatalf("NPID_TEST_ACCEL is %q, not inline or lookaside", name)
	}
	return name == "lookaside"
}
