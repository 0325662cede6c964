package rig

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// Mistake is something that an operator, or the card's disk, does to a daemon that has FoldersInFile.
type Mistake struct {
	Name string
	// Cause is part of what the daemon must say.
	Cause string
	// OfDisk says that it is no reason to refuse a restart, and that changes cannot be stored.
	OfDisk bool
	Make   func(t testing.TB, d *Daemon) (mend func())
}

// Mistakes lists those that no host may notice.
var Mistakes = []Mistake{
	{Name: "typo", Cause: "polers", Make: setting("polers: {count: 2}")},
	{Name: "missing secret", Cause: "host_secret_file", Make: setting("fabric: {defaults: {auth: {host_secret_file: absent}}}")},
	{Name: "absent CPU", Cause: "poller", Make: setting("pollers: {cpus: 1000}")},
	{Name: "bad listener", Cause: "absent", Make: setting("grpc: {listen: ['unix:FOLDER/run/npid.sock', 'unix:FOLDER/absent/sock']}")},
	{Name: "mistyped state_dir", Cause: "does not hold the state", Make: setting("state_dir: FOLDER/staet")},
	{Name: "mistyped run_dir", Cause: "another run folder", Make: setting("run_dir: FOLDER/rnu")},
	{Name: "new master key", Cause: "another master key", Make: replacing("state/master.key", func(path string) error {
		return os.WriteFile(path, []byte(strings.Repeat("5a", 32)), 0o600)
	})},
	{Name: "empty state_dir", Cause: "does not hold the state", OfDisk: true, Make: replacing("state", func(path string) error {
		return os.Mkdir(path, 0o700)
	})},
	{Name: "damaged state file", Cause: "damaged", OfDisk: true, Make: replacing("state/state.db", func(path string) error {
		return os.WriteFile(path, make([]byte, 1<<16), 0o600)
	})},
	{Name: "state file that hangs", Cause: "has not answered", OfDisk: true, Make: replacing("state/state.db", func(path string) error {
		return syscall.Mkfifo(path, 0o600)
	})},
}

func setting(line string) func(testing.TB, *Daemon) func() {
	return func(t testing.TB, d *Daemon) func() {
		d.configure(t, strings.ReplaceAll(line, "FOLDER", d.folder))
		return func() { d.configure(t, "") }
	}
}

func replacing(name string, create func(path string) error) func(testing.TB, *Daemon) func() {
	return func(t testing.TB, d *Daemon) func() {
		path := d.Path(name)
		must(t, os.Rename(path, path+".good"))
		must(t, create(path))
		return func() {
			must(t, os.RemoveAll(path))
			must(t, os.Rename(path+".good", path))
		}
	}
}

// Path returns that of "npid.yaml", "state" or "run", or of a file in those.
func (d *Daemon) Path(name string) string { return filepath.Join(d.folder, name) }

// configure writes the configuration file, with change in place of the line that has the same key.
func (d *Daemon) configure(t testing.TB, change string) {
	text := d.options.Config
	if d.options.FoldersInFile {
		text += fmt.Sprintf("\nstate_dir: %s\nrun_dir: %s\n", d.Path("state"), d.Path("run"))
	}
	if key, _, ok := strings.Cut(change, " "); ok {
		text = strings.Replace("\n"+text, "\n"+key, "\n#"+key, 1) + change
	}
	must(t, os.WriteFile(d.Path("npid.yaml"), []byte(text), 0o600))
}

// Problems is what npictl status would list, as one text.
func (d *Daemon) Problems(t testing.TB) string {
	t.Helper()
	status, err := d.Control.GetStatus(Context(t), &npidv1.GetStatusRequest{})
	must(t, err)
	return strings.Join(status.GetProblems(), "\n")
}

// Survive makes a mistake, has the daemon replaced in spite of it, calls meanwhile, and mends it.
func (d *Daemon) Survive(t testing.TB, mistake Mistake, meanwhile func()) {
	t.Helper()
	mend := mistake.Make(t, d)
	if mistake.OfDisk {
		d.Restart(t)
	} else {
		child, logged := d.Child(), len(d.Log())
		must(t, d.process.Process.Signal(syscall.SIGHUP))
		Eventually(t, "the restart to be refused", func() bool { return strings.Contains(d.Log()[logged:], "not restarting") })
		if said := d.Log()[logged:]; !strings.Contains(said, mistake.Cause) || d.Child() != child {
			t.Errorf("process %d follows %d, and the parent said: %s", d.Child(), child, said)
		}
		for range 2 { // The last good configuration must outlast a daemon that ran on it.
			d.replace(t, func(child int) error { return syscall.Kill(child, syscall.SIGTERM) })
			d.awaitService(t)
		}
	}
	problems := d.Problems(t)
	if !strings.Contains(problems, "last good") || !strings.Contains(problems, mistake.Cause) || strings.Contains(problems, "in memory") != mistake.OfDisk {
		t.Errorf("the status lists: %s", problems)
	}
	meanwhile()
	mend()
	d.Restart(t)
	if problems := d.Problems(t); strings.Contains(problems, "npid runs on") {
		t.Errorf("after the mend, the status lists: %s", problems)
	}
}
