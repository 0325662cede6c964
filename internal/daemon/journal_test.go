package daemon

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"testing"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/internal/control/config"
)

func TestOnlyTheJournalGetsPriorities(t *testing.T) {
	for otherFile, want := range []string{`^<6>2.*one.*\n<4>2.*two\n<4>lines.*\n<3>2.*three.*"v".*\n$`, `^2.*one.*\n2.*two\nlines.*\n2.*three.*\n$`} {
		file, err := os.Create(filepath.Join(t.TempDir(), "log"))
		var stat unix.Stat_t
		if err != nil || unix.Stat(file.Name(), &stat) != nil {
			t.Fatal("cannot make a file:", err)
		}
		t.Setenv("JOURNAL_STREAM", fmt.Sprintf("%d:%d", stat.Dev, stat.Ino+uint64(otherFile)))
		logs := newLogs(file)
		log := logs.Logger(config.Default().Log).With(zap.String("volume", "v"))
		log.Info("one")
		log.Warn("two\nlines")
		log.Error("three")
		logs.queue.Flush(time.Minute)
		if got, _ := os.ReadFile(file.Name()); !regexp.MustCompile(want).Match(got) {
			t.Errorf("the log does not match %s:\n%s", want, got)
		}
		file.Close()
	}
}
