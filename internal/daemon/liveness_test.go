package daemon

import (
	"context"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/npid-project/npid/internal/control/config"
)

func TestStuckPollerFailsHealthAndStarvesTheWatchdog(t *testing.T) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	dir, err := os.MkdirTemp("", "npid")
	check(err)
	defer os.RemoveAll(dir)
	manager, err := net.ListenPacket("unixgram", filepath.Join(dir, "notify"))
	check(err)
	defer manager.Close()
	t.Setenv("NOTIFY_SOCKET", manager.LocalAddr().String())
	fedWithin := func(wait time.Duration) bool {
		check(manager.SetReadDeadline(time.Now().Add(wait)))
		message := make([]byte, 64)
		n, _, _ := manager.ReadFrom(message)
		return string(message[:n]) == "WATCHDOG=1"
	}

	c := config.Default()
	c.StateDir, c.RunDir, c.Metrics.Listen, c.Pollers.Count = dir, dir, "", 2
	d, err := Start(c, Options{})
	check(err)
	defer d.Close()
	release := make(chan struct{})
	d.dataPath.Pollers[1].Post(func() { <-release })
	go d.feedWatchdog(t.Context(), time.Hour)

	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	answer := httptest.NewRecorder()
	d.answerHealth(answer, httptest.NewRequestWithContext(ctx, http.MethodGet, "/healthz", nil))
	if answer.Code != http.StatusServiceUnavailable || fedWithin(100*time.Millisecond) {
		t.Errorf("with a stuck poller health is %d, or the watchdog was fed", answer.Code)
	}
	close(release)
	if !fedWithin(time.Minute) {
		t.Error("the watchdog is not fed")
	}
}
