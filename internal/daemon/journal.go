package daemon

import (
	"fmt"
	"os"
	"strings"

	"go.uber.org/zap/buffer"
	"go.uber.org/zap/zapcore"
	"golang.org/x/sys/unix"
)

// isJournal reports whether systemd connected file to the journal (systemd.exec(5), $JOURNAL_STREAM).
func isJournal(file *os.File) bool {
	var stat unix.Stat_t
	return unix.Fstat(int(file.Fd()), &stat) == nil && os.Getenv("JOURNAL_STREAM") == fmt.Sprintf("%d:%d", stat.Dev, stat.Ino)
}

// journalEncoder starts each line with its syslog priority, which the journal takes off again (sd-daemon(3)).
type journalEncoder struct{ zapcore.Encoder }

func (e journalEncoder) Clone() zapcore.Encoder { return journalEncoder{e.Encoder.Clone()} }

func (e journalEncoder) EncodeEntry(entry zapcore.Entry, fields []zapcore.Field) (*buffer.Buffer, error) {
	encoded, err := e.Encoder.EncodeEntry(entry, fields)
	if err != nil {
		return nil, err
	}
	text := encoded.String()
	encoded.Reset()
	for line := range strings.Lines(text) {
		encoded.AppendString(priorityOf(entry.Level))
		encoded.AppendString(line)
	}
	return encoded, nil
}

func priorityOf(level zapcore.Level) string {
	switch level {
	case zapcore.DebugLevel:
		return "<7>"
	case zapcore.InfoLevel:
		return "<6>"
	case zapcore.WarnLevel:
		return "<4>"
	case zapcore.ErrorLevel:
		return "<3>"
	default:
		return "<2>"
	}
}
