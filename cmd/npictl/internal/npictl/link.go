package npictl

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/npid-project/npid/internal/control/config"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// maxReplyBytes holds the lists and counters of a full daemon.
const maxReplyBytes = 64 << 20

// link is the connection to the daemon. It turns the errors of calls into advice.
type link struct {
	address                               string
	certFile, keyFile, caFile, serverName string
	plaintext                             bool
	timeout                               time.Duration

	conn    *grpc.ClientConn
	dialErr atomic.Pointer[error] // gRPC keeps only its text
}

func (l *link) open() (npidv1.ControlServiceClient, error) {
	if l.address == "" {
		l.address = config.DefaultGRPCAddress()
	} else if strings.HasPrefix(l.address, "/") || strings.HasPrefix(l.address, ".") {
		l.address = "unix:" + l.address
	}
	network, address, err := config.SplitAddress(l.address)
	if err != nil {
		return nil, usagef("--address: %w", err)
	}
	if l.timeout <= 0 {
		return nil, usagef("--timeout must be above zero")
	}
	creds, err := l.credentials(network, address)
	if err != nil {
		return nil, err
	}
	authority := "localhost"
	if network == "tcp" {
		authority = address
	}
	l.conn, err = grpc.NewClient("passthrough:///"+strings.ReplaceAll(authority, "%", "%25"),
		grpc.WithTransportCredentials(creds), grpc.WithUnaryInterceptor(l.call), grpc.WithUserAgent("npictl"),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxReplyBytes)),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			conn, err := new(net.Dialer).DialContext(ctx, network, address)
			l.dialErr.Store(&err)
			return conn, err
		}))
	return npidv1.NewControlServiceClient(l.conn), err
}

func (l *link) close() {
	if l.conn != nil {
		_ = l.conn.Close()
	}
}

func (l *link) usesTLS() bool { return l.certFile != "" || l.keyFile != "" || l.caFile != "" }

func (l *link) credentials(network, address string) (credentials.TransportCredentials, error) {
	switch {
	case network == "unix": // the daemon never uses TLS there
	case l.usesTLS():
		return l.mutualTLS()
	case !l.plaintext && !config.IsLoopback(address):
		return nil, usagef("%s is not on this machine: give --cert, --cert-key and --ca for mutual TLS, or --insecure-plaintext", address)
	}
	return insecure.NewCredentials(), nil
}

func (l *link) mutualTLS() (credentials.TransportCredentials, error) {
	if l.certFile == "" || l.keyFile == "" {
		return nil, usagef("mutual TLS needs both --cert and --cert-key")
	}
	cert, err := tls.LoadX509KeyPair(l.certFile, l.keyFile)
	if err != nil {
		return nil, fmt.Errorf("--cert and --cert-key: %w", err)
	}
	cfg := &tls.Config{Certificates: []tls.Certificate{cert}, ServerName: l.serverName, MinVersion: tls.VersionTLS12}
	if l.caFile != "" {
		pem, err := os.ReadFile(l.caFile)
		if err != nil {
			return nil, fmt.Errorf("--ca: %w", err)
		}
		if cfg.RootCAs = x509.NewCertPool(); !cfg.RootCAs.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("--ca: %s holds no PEM certificate", l.caFile)
		}
	}
	return credentials.NewTLS(cfg), nil
}

func (l *link) call(ctx context.Context, method string, request, reply any,
	conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption,
) error {
	ctx, cancel := context.WithTimeout(ctx, l.timeout)
	defer cancel()
	var daemon peer.Peer
	if err := invoke(ctx, method, request, reply, conn, append(options, grpc.Peer(&daemon))...); err != nil {
		return l.explain(method, status.Convert(err), daemon.Addr != nil)
	}
	return nil
}

// explain adds what to do next. reached tells the daemon's own refusals from a failure to connect.
func (l *link) explain(method string, s *status.Status, reached bool) error {
	if !reached && s.Code() != codes.Canceled {
		return l.explainNoDaemon(s)
	}
	message := printable(s.Message())
	if next := nextStep(method, s.Code()); next != "" {
		message += "\n" + next
	}
	return errors.New(message)
}

func (l *link) explainNoDaemon(s *status.Status) error {
	var dialErr error
	if stored := l.dialErr.Load(); stored != nil {
		dialErr = *stored
	}
	cause, next := s.Message(), "If it uses mutual TLS, give --cert, --cert-key and --ca."
	if l.usesTLS() {
		next = "Check that it uses TLS, that --ca signed its certificate for this name (see --server-name), and that it trusts --cert."
	}
	if dialErr != nil {
		cause, next = rootCause(dialErr).Error(), "Start it with `npid serve` or `systemctl start npid`, or say where it is with --address."
	}
	if errors.Is(dialErr, fs.ErrPermission) {
		next = "Run as root, or join the group that owns the socket."
	}
	return fmt.Errorf("cannot reach npid at %s: %s\n%s", l.address, cause, next)
}

func rootCause(err error) error {
	for errors.Unwrap(err) != nil {
		err = errors.Unwrap(err)
	}
	return err
}

func nextStep(method string, code codes.Code) string {
	type failure struct {
		method string
		code   codes.Code
	}
	const (
		attach       = npidv1.ControlService_AttachVolume_FullMethodName
		create       = npidv1.ControlService_CreateDevice_FullMethodName
		deleteDevice = npidv1.ControlService_DeleteDevice_FullMethodName
		detach       = npidv1.ControlService_DetachVolume_FullMethodName
	)
	steps := map[failure]string{
		{attach, codes.NotFound}:                 "`npictl status` shows the devices, and the host NQN that the target must allow.",
		{attach, codes.Unavailable}:              "Check that the target is running and that the daemon can reach it, then repeat the command.",
		{attach, codes.AlreadyExists}:            "`npictl volume show` tells how it is attached.",
		{create, codes.AlreadyExists}:            "`npictl device show` tells how it is set up.",
		{deleteDevice, codes.FailedPrecondition}: "`npictl device show` lists them, and `npictl volume detach` takes one off.",
		{detach, codes.DeadlineExceeded}:         "The detach goes on. Repeat the command to wait for it before using the volume elsewhere.",
		{"", codes.NotFound}:                     "`npictl status` shows all devices and volumes.",
		{"", codes.DeadlineExceeded}:             "It is safe to repeat the command, with a longer --timeout if need be.",
		{"", codes.Canceled}:                     "It is safe to repeat the command.",
		{"", codes.Unavailable}:                  "It is safe to repeat the command.",
		{"", codes.Internal}:                     "The daemon's log has more: `journalctl -u npid`.",
	}
	if step, ok := steps[failure{method, code}]; ok {
		return step
	}
	return steps[failure{"", code}]
}
