package model

import (
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/npid-project/npid/bdev/remote"
)

func TestAFlappingVolumeLogsLittleAndLosesNoCount(t *testing.T) {
	core, lines := observer.New(zap.WarnLevel)
	h, now := healthLog{log: zap.New(core), state: remote.Online}, time.Now()
	for second := range 90 {
		is := health{state: remote.Online, failures: 5 * uint64(min(second, 60))}
		if second < 60 && second%2 == 0 {
			is.state, is.slowPaths = remote.Offline, map[string]time.Duration{"a": time.Second}
		}
		h.note(now.Add(time.Duration(second)*time.Second), is)
	}
	for text, want := range map[string]int{"is offline": 6, "online again": 6, "I/O failed": 7, "no more I/O": 1, "path is slow": 3, "no longer": 3} {
		if got := lines.FilterMessageSnippet(text).Len(); got != want {
			t.Errorf("%d lines say %q, want %d", got, text, want)
		}
	}
	var failed uint64
	for _, line := range lines.FilterMessage("I/O failed").All() {
		count, _ := line.ContextMap()["commands"].(uint64)
		failed += count
	}
	if failed != 300 {
		t.Errorf("the lines count %d failed commands of 300", failed)
	}
}
