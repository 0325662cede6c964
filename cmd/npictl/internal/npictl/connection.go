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

// connection leads to the daemon. It turns the errors of calls into advice.
type connection struct {
	address                               string
	certFile, keyFile, caFile, serverName string
	plaintext                             bool
	timeout                               time.Duration

	conn    *grpc.ClientConn
	dialErr atomic.Pointer[error] // gRPC keeps only its text
}

func (c *connection) open() (npidv1.ControlServiceClient, error) {
	if c.address == "" {
		c.address = config.DefaultGRPCAddress()
	} else if strings.HasPrefix(c.address, "/") || strings.HasPrefix(c.address, ".") {
		c.address = "unix:" + c.address
	}
	network, address, err := config.SplitAddress(c.address)
	if err != nil {
		return nil, usagef("--address: %w", err)
	}
	if c.timeout <= 0 {
		return nil, usagef("--timeout must be above zero")
	}
	creds, err := c.credentials(network, address)
	if err != nil {
		return nil, err
	}
	authority := "localhost"
	if network == "tcp" {
		authority = address
	}
	c.conn, err = grpc.NewClient("passthrough:///"+strings.ReplaceAll(authority, "%", "%25"),
		grpc.WithTransportCredentials(creds), grpc.WithUnaryInterceptor(c.call), grpc.WithUserAgent("npictl"),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxReplyBytes)),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			conn, err := new(net.Dialer).DialContext(ctx, network, address)
			c.dialErr.Store(&err)
			return conn, err
		}))
	return npidv1.NewControlServiceClient(c.conn), err
}

func (c *connection) close() {
	if c.conn != nil {
		_ = c.conn.Close()
	}
}

func (c *connection) usesTLS() bool { return c.certFile != "" || c.keyFile != "" || c.caFile != "" }

func (c *connection) credentials(network, address string) (credentials.TransportCredentials, error) {
	switch {
	case network == "unix": // the daemon never uses TLS there
	case c.usesTLS():
		return c.mutualTLS()
	case !c.plaintext && !config.IsLoopback(address):
		return nil, usagef("%s is not on this machine: give --cert, --cert-key and --ca for mutual TLS, or --insecure-plaintext", address)
	}
	return insecure.NewCredentials(), nil
}

func (c *connection) mutualTLS() (credentials.TransportCredentials, error) {
	if c.certFile == "" || c.keyFile == "" {
		return nil, usagef("mutual TLS needs both --cert and --cert-key")
	}
	cert, err := tls.LoadX509KeyPair(c.certFile, c.keyFile)
	if err != nil {
		return nil, fmt.Errorf("--cert and --cert-key: %w", err)
	}
	cfg := &tls.Config{Certificates: []tls.Certificate{cert}, ServerName: c.serverName, MinVersion: tls.VersionTLS12}
	if c.caFile != "" {
		pem, err := os.ReadFile(c.caFile)
		if err != nil {
			return nil, fmt.Errorf("--ca: %w", err)
		}
		if cfg.RootCAs = x509.NewCertPool(); !cfg.RootCAs.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("--ca: %s holds no PEM certificate", c.caFile)
		}
	}
	return credentials.NewTLS(cfg), nil
}

func (c *connection) call(ctx context.Context, method string, request, reply any,
	conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption,
) error {
	ctx, cancel := context.WithTimeout(ctx, c.timeout)
	defer cancel()
	var daemon peer.Peer
	if err := invoke(ctx, method, request, reply, conn, append(options, grpc.Peer(&daemon))...); err != nil {
		return c.explain(method, status.Convert(err), daemon.Addr != nil)
	}
	return nil
}

// explain adds what to do next. reached tells the daemon's own refusals from a failure to connect.
func (c *connection) explain(method string, s *status.Status, reached bool) error {
	if !reached && s.Code() != codes.Canceled {
		return c.explainNoDaemon(s)
	}
	message := printable(s.Message())
	if next := nextStep(method, s.Code()); next != "" {
		message += "\n" + next
	}
	return errors.New(message)
}

func (c *connection) explainNoDaemon(s *status.Status) error {
	var dialErr error
	if stored := c.dialErr.Load(); stored != nil {
		dialErr = *stored
	}
	cause, next := s.Message(), "If it uses mutual TLS, give --cert, --cert-key and --ca."
	if c.usesTLS() {
		next = "Check that it uses TLS, that --ca signed its certificate for this name (see --server-name), and that it trusts --cert."
	}
	if dialErr != nil {
		cause, next = rootCause(dialErr).Error(), "Start it with `npid serve` or `systemctl start npid`, or say where it is with --address."
	}
	if errors.Is(dialErr, fs.ErrPermission) {
		next = "Run as root, or join the group that owns the socket."
	}
	return fmt.Errorf("cannot reach npid at %s: %s\n%s", c.address, cause, next)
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
