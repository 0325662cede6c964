package config

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func runAs(t *testing.T, uid int, environment string) {
	effectiveUID = func() int { return uid }
	t.Cleanup(func() { effectiveUID = os.Geteuid })
	for _, name := range []string{"HOME", "XDG_STATE_HOME", "XDG_RUNTIME_DIR", "STATE_DIRECTORY", "RUNTIME_DIRECTORY"} {
		t.Setenv(name, "")
	}
	for _, setting := range strings.Fields(environment) {
		name, value, _ := strings.Cut(setting, "=")
		t.Setenv(name, value)
	}
}

func TestDefaultFolders(t *testing.T) {
	for _, test := range []struct {
		uid                     int
		environment, state, run string
	}{
		{0, "HOME=/root XDG_RUNTIME_DIR=/r", "/var/lib/npid", "/run/npid"},
		{1, "HOME=/h", "/h/.local/state/npid", "/h/.local/run/npid"},
		{1, "HOME=/h XDG_STATE_HOME=/s XDG_RUNTIME_DIR=/r", "/s/npid", "/r/npid"},
		{1, "XDG_STATE_HOME=/s XDG_RUNTIME_DIR=/r", "/s/npid", "/r/npid"},
		{1, "HOME=/h STATE_DIRECTORY=/a:/b RUNTIME_DIRECTORY=/c", "/a", "/c"},
		{1, "", "/var/lib/npid", "/run/npid"},
	} {
		runAs(t, test.uid, test.environment)
		if c := Default(); c.StateDir != test.state || c.RunDir != test.run {
			t.Errorf("user %d with %q gets %s and %s", test.uid, test.environment, c.StateDir, c.RunDir)
		}
	}
}

func TestClientPrefersItsUsersDaemon(t *testing.T) {
	dir := t.TempDir()
	runAs(t, 1, "XDG_RUNTIME_DIR="+dir)
	if got := DefaultGRPCAddress(); got != "unix:/run/npid/npid.sock" {
		t.Errorf("with no daemon of its own it goes to %s", got)
	}
	own := filepath.Join(dir, "npid", socketName)
	if err := os.MkdirAll(own, 0o700); err != nil {
		t.Fatal(err)
	}
	if got := DefaultGRPCAddress(); got != "unix:"+own {
		t.Errorf("with one it goes to %s", got)
	}
}

func TestMasterKeyInPlaceOfItsFileIsNotPrinted(t *testing.T) {
	key := strings.Repeat("5a", 32)
	for _, setting := range []string{"master_key_file", "previous_master_key_file"} {
		if _, err := load(t, "keys: {"+setting+": "+key+"}"); err == nil || strings.Contains(err.Error(), key) {
			t.Errorf("%s gave %v", setting, err)
		}
	}
}
