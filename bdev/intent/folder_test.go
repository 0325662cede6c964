package intent

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/npid-project/npid/bdev"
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

type sink struct{ bdev.Channel }

func (sink) Submit(*bdev.Request) {}

func submit(r *Record, op bdev.Op) { (&channel{sink{}, r}).Submit(&bdev.Request{Op: op}) }

func TestOnlyACrashAfterAWriteOrAFenceCostsAWait(t *testing.T) {
	for name, c := range map[string]struct {
		run  func(*Record)
		want time.Duration
	}{
		"read":                  {func(r *Record) { submit(r, bdev.OpRead) }, 0},
		"write":                 {func(r *Record) { submit(r, bdev.OpWrite) }, fenceTime},
		"discard":               {func(r *Record) { submit(r, bdev.OpDeallocate) }, fenceTime},
		"write, stop":           {func(r *Record) { submit(r, bdev.OpWrite); r.Close() }, 0},
		"fence, stop":           {func(r *Record) { r.SetFenced(true); r.Close() }, fenceTime},
		"fence lifted":          {func(r *Record) { r.SetFenced(true); r.SetFenced(false) }, 0},
		"fence lifted too late": {func(r *Record) { r.SetFenced(true); r.Close(); r.SetFenced(false) }, fenceTime},
		"removed":               {func(r *Record) { r.SetFenced(true); r.Remove() }, 0},
	} {
		t.Run(name, func(t *testing.T) {
			m := newMachine(t)
			c.run(m.open().Create("v"))
			m.restart(false, c.want)
		})
	}
}

func TestRestartsDoNotRenewADeadline(t *testing.T) {
	m := newMachine(t)
	m.open().Create("v").SetFenced(true)
	for left := fenceTime; left > 0; left -= 6 * time.Second {
		r := m.restart(false, left)
		r.SetFenced(r.Quiesce(fenceTime))
		submit(r, bdev.OpWrite) // It waits behind the fence.
		m.now += 6 * time.Second
	}
	r := m.restart(false, 0)
	if r.Quiesce(fenceTime) {
		t.Error("the volume is quiesced")
	}
	submit(r, bdev.OpWrite)
	m.restart(false, fenceTime)
}

func TestWritesInFlightNeedAWaitUnlessReplayed(t *testing.T) {
	m := newMachine(t)
	submit(m.open().Create("v"), bdev.OpWrite)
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
	submit(m.restart(false, 0), bdev.OpWrite)
	m.must(os.Remove(m.path("v.intent.new")))
	m.restart(true, fenceTime)
}

func TestAPollersCallsAllocateNothing(t *testing.T) {
	r := newMachine(t).open().Create("v")
	r.now = bootTime
	c, write := &channel{sink{}, r}, &bdev.Request{Op: bdev.OpWrite}
	if n := testing.AllocsPerRun(10, func() { c.Submit(write); r.SetFenced(true); r.SetFenced(false) }); n != 0 {
		t.Errorf("%v allocations", n)
	}
}
