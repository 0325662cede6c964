package daemon

import (
	"io"
	"os"
	"os/signal"
	"syscall"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"google.golang.org/grpc/grpclog"

	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/logqueue"
)

// flushLimit is short, since hosts wait for the next process meanwhile.
const flushLimit = 500 * time.Millisecond

// Logs is the process's standard error, behind a queue that makes nobody wait.
type Logs struct {
	queue   *logqueue.Queue
	journal bool
}

func newLogs(output *os.File) *Logs { return &Logs{logqueue.New(output), isJournal(output)} }

// OpenLogs takes standard error over. Call it once, and Flush before the process exits.
func OpenLogs() *Logs {
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE) // Go would exit when the reader does.
	l := newLogs(os.Stderr)
	if os.Getenv("GRPC_GO_LOG_SEVERITY_LEVEL") == "" {
		grpclog.SetLoggerV2(grpclog.NewLoggerV2(io.Discard, io.Discard, l.queue))
	}
	return l
}

// Logger returns a logger that writes there.
func (l *Logs) Logger(settings config.Log) *zap.Logger {
	format := zap.NewProductionEncoderConfig()
	format.EncodeTime, format.EncodeDuration = zapcore.ISO8601TimeEncoder, zapcore.StringDurationEncoder
	encoder := zapcore.NewConsoleEncoder(format)
	if settings.Format == "json" {
		encoder = zapcore.NewJSONEncoder(format)
	}
	if l.journal {
		encoder = journalEncoder{encoder}
	}
	output := zapcore.AddSync(l.queue)
	log := zap.New(zapcore.NewCore(encoder, output, settings.Level), zap.ErrorOutput(output))
	l.queue.OnLoss(func(lines uint64) {
		log.Error("log lines were dropped, because standard error did not take them", zap.Uint64("lines", lines))
	})
	return log
}

// Flush gives the last lines a moment to be written.
func (l *Logs) Flush() { l.queue.Flush(flushLimit) }
