package rig

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
)

// Release is the commit of a released version. The zero value is this tree.
type Release string

// Releases are those with which this tree must stay compatible.
var Releases = []Release{
	"ebb7979",
}

// ForEachRelease runs a subtest for each release.
func ForEachRelease(t *testing.T, test func(*testing.T, Release)) {
	for _, release := range Releases {
		t.Run(string(release), func(t *testing.T) { test(t, release) })
	}
}

// Source returns the folder of a release's source, which it takes from git's history.
func (r Release) Source(t testing.TB) string {
	t.Helper()
	tree := filepath.Dir(Output(t, exec.Command("go", "env", "GOMOD")))
	if r == "" {
		return tree
	}
	folder := filepath.Join(programs, string(r), "source")
	must(t, once(folder, func() error {
		archive := folder + ".tar"
		if err := os.MkdirAll(folder, 0o755); err != nil {
			return err
		}
		if output, err := exec.Command("git", "-C", tree, "archive", "-o", archive, string(r)).CombinedOutput(); err != nil {
			return fmt.Errorf("release %s must be in git's history; a shallow clone needs \"git fetch --unshallow\": %w\n%s", r, err, output)
		}
		return exec.Command("tar", "-xf", archive, "-C", folder).Run()
	}))
	return folder
}

// Program returns the path of a release's npid, npictl or npihost.
func (r Release) Program(t testing.TB, name string) string {
	t.Helper()
	if testing.Short() {
		t.Skip("builds and runs the programs")
	}
	folder := filepath.Join(programs, string(r), "bin")
	build := exec.Command("go", "build", "-o", folder+"/", module+"/cmd/...")
	if r != "" {
		build.Dir = r.Source(t)
	}
	must(t, once(folder, func() error {
		if output, err := build.CombinedOutput(); err != nil {
			return fmt.Errorf("build the programs: %w\n%s", err, output)
		}
		return nil
	}))
	return filepath.Join(folder, name)
}

var made sync.Map // by folder, a func() error

func once(folder string, fill func() error) error {
	first, _ := made.LoadOrStore(folder, sync.OnceValue(fill))
	return first.(func() error)()
}

// Output runs a command that must succeed, and returns its standard output, trimmed.
func Output(t testing.TB, command *exec.Cmd) string {
	t.Helper()
	var complaints bytes.Buffer
	command.Stderr = &complaints
	output, err := command.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s%s", command, err, output, &complaints)
	}
	return strings.TrimSpace(string(output))
}
