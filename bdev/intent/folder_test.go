package intent

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"go.uber.org/zap"
)

const fenceTime = 15 * time.Second

// machine runs one process after another. To leave a record open is to crash.
type machine struct {
	*testing.T
	dir string
	now time.Duration
}

func newMachine(t *testing.T) *machine {
	m := &machine{T: t, dir: t.TempDir(), now: time.Hour}
	m.open().Commit()
	return m
}

func (m *machine) must(err error) {
	m.Helper()
	if err != nil {
		m.Fatal(err)
	}
}

func (m *machine) open() *Folder {
	f, err := Open(m.dir, m.dir, 0, zap.NewNop())
	m.must(err)
	f.now = func() int64 { return int64(m.now) }
	return f
}

func (m *machine) path(name string) string { return filepath.Join(m.dir, "writes", name) }

func (m *machine) restart(replays bool, want time.Duration) *Record {
	m.Helper()
	f := m.open()
	r := f.Recover("v", fenceTime, replays)
	f.Commit()
	if got := r.Remaining(); got != want {
		m.Errorf("old writes may land for %v, not %v", got, want)
	}
	return r
}

func TestOnlyACrashAfterAWriteOrAFenceCostsAWait(t *testing.T) {
	for name, c := range map[string]struct {
		run  func(*Record)
		want time.Duration
	}{
		"no write":              {func(*Record) {}, 0},
		"write":                 {(*Record).Writing, fenceTime},
		"write, stop":           {func(r *Record) { r.Writing(); r.Close() }, 0},
		"no answer yet, stop":   {func(r *Record) { r.Raise(8, 16); r.Close() }, fenceTime},
		"deadline, stop":        {func(r *Record) { r.Settle(r.Raise(8, 16), time.Second); r.Close() }, time.Second},
		"fence lifted":          {func(r *Record) { r.Settle(r.Raise(8, 16), 0) }, 0},
		"fence lifted too late": {func(r *Record) { id := r.Raise(8, 16); r.Close(); r.Settle(id, 0) }, fenceTime},
		"removed":               {func(r *Record) { r.Raise(8, 16); r.Remove() }, 0},
	} {
		t.Run(name, func(t *testing.T) {
			m := newMachine(t)
			c.run(m.open().Create("v"))
			m.restart(false, c.want)
		})
	}
}

func TestRestartsNeitherRenewNorWidenAFence(t *testing.T) {
	m := newMachine(t)
	r := m.open().Create("v")
	r.Settle(r.Raise(8, 16), fenceTime)
	for want := fenceTime; want > 0; want -= 6 * time.Second {
		r = m.restart(true, want)
		inFlight := r.Inherited(func(first, end uint64, left time.Duration) {
			if first != 8 || end != 16 || left != want {
				t.Errorf("blocks %d to %d are fenced for %v", first, end, left)
			}
		})
		if inFlight != 0 {
			t.Errorf("replays must wait for %v", inFlight)
		}
		r.Writing()
		r.Close()
		m.now += 6 * time.Second
	}
	m.restart(true, 0)
}

func TestWritesInFlightNeedAWaitUnlessReplayed(t *testing.T) {
	m := newMachine(t)
	m.open().Create("v").Writing()
	m.restart(true, 0)
	m.now += time.Second
	if !m.restart(true, 0).NotReplayed() {
		t.Error("the writes are forgotten")
	}
	m.restart(true, fenceTime-time.Second)
}

func TestFilesOfTheFirstReleaseAreReadAndItThenTrustsNone(t *testing.T) {
	for _, c := range []struct {
		file    string
		replays bool
		want    time.Duration
	}{{"other.fenced", false, 0}, {"v.written", true, 0}, {"v.written", false, fenceTime}, {"v.fenced", true, fenceTime}} {
		m := newMachine(t)
		bootID, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
		m.must(err)
		for _, path := range []string{filepath.Join(m.dir, "stamp"), m.path("stamp")} {
			m.must(os.WriteFile(path, append(bootID, "TOKEN"...), 0o600))
		}
		m.must(os.WriteFile(m.path(c.file), nil, 0o600))
		m.restart(c.replays, c.want)
		if exists(m.path("stamp")) {
			t.Error("after a rollback, that release would take the lack of its files for a lack of writes")
		}
		m.now += fenceTime
		m.restart(false, 0)
	}
}

func TestRecordThatCannotBeReadOrKeptCostsAWait(t *testing.T) {
	for _, content := range [][]byte{nil, make([]byte, 4096)} {
		m := newMachine(t)
		m.must(os.WriteFile(m.path("v.intent"), content, 0o600))
		m.restart(true, fenceTime)
	}
	m := newMachine(t)
	m.must(os.Mkdir(m.path("v.intent.new"), 0o700))
	m.restart(false, 0).Writing()
	m.must(os.Remove(m.path("v.intent.new")))
	m.restart(true, fenceTime)
}

func TestAPollersCallsAllocateNothing(t *testing.T) {
	r := newMachine(t).open().Create("v")
	r.now = bootTime
	if n := testing.AllocsPerRun(10, func() { r.Writing(); r.Settle(r.Raise(8, 16), time.Second) }); n != 0 {
		t.Errorf("%v allocations", n)
	}
}
