package daemon

import (
	"fmt"
	"time"

	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/reflection"

	"github.com/npid-project/npid/internal/control/api"
	"github.com/npid-project/npid/sma"
)

const (
	maxRequestBytes    = 256 << 10
	maxCallsPerConn    = 1024
	handshakeTimeout   = 10 * time.Second
	shortestClientPing = 5 * time.Second // spdk-csi pings every 10 s, even with no call open
)

// listenGRPC opens the listeners. Clients wait there until serve is called, which needs the model.
func (d *Daemon) listenGRPC() (serve func(), err error) {
	settings := d.config.GRPC
	group, err := settings.GroupID()
	if err != nil {
		return nil, err
	}
	security := transportSecurity{TransportCredentials: insecure.NewCredentials()}
	if settings.TLS != nil {
		security.TransportCredentials = credentials.NewTLS(settings.TLS.Loaded)
	}
	for _, address := range d.config.GRPCAddresses() {
		listener, err := d.listen(address, group)
		if err != nil {
			return nil, fmt.Errorf("gRPC: %w", err)
		}
		if settings.TLS == nil && !isLocal(listener.Addr()) {
			d.log.Warn("anyone who can reach this address controls the daemon, and keys cross the network in the clear", zap.Stringer("grpc", listener.Addr()))
		}
		d.grpcListeners = append(d.grpcListeners, listener)
	}
	return func() { d.serveGRPC(security) }, nil
}

func connectionLimits() []grpc.ServerOption {
	return []grpc.ServerOption{
		grpc.MaxRecvMsgSize(maxRequestBytes),
		grpc.MaxConcurrentStreams(maxCallsPerConn),
		grpc.ConnectionTimeout(handshakeTimeout),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: shortestClientPing, PermitWithoutStream: true}),
	}
}

func (d *Daemon) serveGRPC(security credentials.TransportCredentials) {
	server := grpc.NewServer(append(connectionLimits(),
		grpc.Creds(security), grpc.ChainUnaryInterceptor(d.observeUnary, d.recoverUnary), grpc.ChainStreamInterceptor(d.observeStream, d.recoverStream))...)
	(*sma.Model)(d.model).RegisterAgent(server)
	api.Register(server, d.model)
	d.opi.Register(server)
	checks := health.NewServer()
	for service := range server.GetServiceInfo() {
		checks.SetServingStatus(service, healthpb.HealthCheckResponse_SERVING)
	}
	healthpb.RegisterHealthServer(server, checks)
	reflection.Register(server)
	for _, listener := range d.grpcListeners {
		go d.serve("gRPC", func() error { return server.Serve(listener) })
	}
	d.atStop(func() {
		// Stop waits for a client that is silent in its handshake, and hosts should not wait with it.
		stopped := make(chan struct{})
		go func() { server.Stop(); close(stopped) }()
		select {
		case <-stopped:
		case <-time.After(time.Second):
		}
	})
}

func (d *Daemon) serve(what string, serve func() error) {
	err := serve()
	select {
	case <-d.stopping:
	default:
		d.log.Error("a listener has failed", zap.String("service", what), zap.Error(err))
	}
}
