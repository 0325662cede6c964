package daemon

import (
	"context"
	"fmt"
	"net/http"
	"net/http/pprof"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/singleflight"
)

const (
	healthTimeout = 5 * time.Second
)

func (d *Daemon) listenHTTP() (err error) {
	if !d.config.Metrics.Enabled() {
		return nil
	}
	if d.httpListener, err = d.listen(d.config.Metrics.Listen, -1); err != nil {
		return fmt.Errorf("metrics: %w; choose another address with --metrics, or none with --metrics=off", err)
	}
	return nil
}

// serveHTTP starts once the state is restored and gRPC is served, so a daemon that answers is ready.
func (d *Daemon) serveHTTP() {
	if d.httpListener == nil {
		return
	}
	errorLog := zap.NewStdLog(d.log)
	mux := http.NewServeMux()
	compress := !isLocal(d.httpListener.Addr()) // Without a network it only costs CPU time.
	mux.Handle("GET /metrics", d.metrics.Handler(errorLog, compress))
	mux.HandleFunc("GET /healthz", d.answerHealth)
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, r *http.Request) {
		select {
		case <-d.stopping:
			http.Error(w, "stopping", http.StatusServiceUnavailable)
		default:
			d.answerHealth(w, r)
		}
	})
	if d.config.Metrics.Pprof {
		mux.HandleFunc("/debug/pprof/", pprof.Index)
		mux.HandleFunc("/debug/pprof/profile", pprof.Profile)
		mux.HandleFunc("/debug/pprof/symbol", pprof.Symbol)
		mux.HandleFunc("/debug/pprof/trace", pprof.Trace)
	}
	server := &http.Server{Handler: mux, ErrorLog: errorLog, ReadHeaderTimeout: handshakeTimeout, IdleTimeout: 5 * time.Minute}
	go d.serve("metrics", func() error { return server.Serve(d.httpListener) })
	d.atStop(func() { server.Close() })
}

func (d *Daemon) answerHealth(w http.ResponseWriter, r *http.Request) {
	ctx, cancel := context.WithTimeout(r.Context(), healthTimeout)
	defer cancel()
	if !d.liveness.alive(ctx) {
		http.Error(w, "a poller is stuck", http.StatusServiceUnavailable)
		return
	}
	fmt.Fprintln(w, "ok")
}

// liveness tells whether the pollers turn. All who ask share one probe, which a stuck poller keeps for ever.
type liveness struct {
	turn  func()
	probe singleflight.Group
}

func (l *liveness) alive(ctx context.Context) bool {
	select {
	case <-l.probe.DoChan("", func() (any, error) { l.turn(); return nil, nil }):
		return true
	case <-ctx.Done():
		return false
	}
}
