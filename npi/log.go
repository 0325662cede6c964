package npi

import (
	"sync"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

// A host can cause every line that its function logs, so their rate is limited.
const (
	logLines  = 30
	logPeriod = time.Minute
)

func limitLog(log *zap.Logger) *zap.Logger {
	limit := &logLimit{}
	return log.WithOptions(zap.WrapCore(func(core zapcore.Core) zapcore.Core { return limitedCore{core, limit} }))
}

type logLimit struct {
	mu    sync.Mutex
	since time.Time
	lines int
}

// take counts a line, and returns its number within the period.
func (r *logLimit) take(now time.Time) int {
	r.mu.Lock()
	defer r.mu.Unlock()
	if now.Sub(r.since) >= logPeriod {
		r.since, r.lines = now, 0
	}
	r.lines++
	return r.lines
}

type limitedCore struct {
	zapcore.Core
	limit *logLimit
}

func (c limitedCore) With(fields []zapcore.Field) zapcore.Core {
	return limitedCore{c.Core.With(fields), c.limit}
}

func (c limitedCore) Check(entry zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	if !c.Enabled(entry.Level) {
		return checked
	}
	line := c.limit.take(entry.Time)
	if line > logLines {
		return checked
	}
	if line == logLines {
		entry.Message += " (no more is logged about this device for up to a minute)"
	}
	return c.Core.Check(entry, checked)
}
