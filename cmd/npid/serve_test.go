package main

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestSettingsAreCheckedBeforeAnythingStarts(t *testing.T) {
	file := filepath.Join(t.TempDir(), "npid.yaml")
	if err := os.WriteFile(file, []byte("accel:\n  driver: fpga\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	for want, arguments := range map[string][]string{
		"is valid":                  {"check-config", "--offline", "../../deploy/npid.yaml"},
		file + ":2: accel.driver: ": {"check-config", file},
		"--pollers: 99 is not":      {"serve", "--config", file, "--accel", "inline", "--pollers", "99"},
	} {
		var output bytes.Buffer
		root := newRootCommand()
		root.SetOut(&output)
		root.SetArgs(arguments)
		if err := root.ExecuteContext(t.Context()); err != nil {
			output.WriteString(err.Error())
		}
		if got := strings.TrimSpace(output.String()); !strings.Contains(got, want) || strings.Contains(got, "\n") {
			t.Errorf("%v gave %q, want only %q", arguments, got, want)
		}
	}
}
