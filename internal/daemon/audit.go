package daemon

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"strings"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protopath"
	"google.golang.org/protobuf/reflect/protorange"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/descriptorpb"
)

// transportSecurity asks the kernel who is at the other end of a Unix socket.
// Other connections go to the credentials that it wraps.
type transportSecurity struct {
	credentials.TransportCredentials
}

type localCaller struct{ *unix.Ucred }

func (localCaller) AuthType() string { return "unix" }

func (s transportSecurity) ServerHandshake(conn net.Conn) (net.Conn, credentials.AuthInfo, error) {
	local, ok := conn.(*net.UnixConn)
	if !ok {
		return s.TransportCredentials.ServerHandshake(conn)
	}
	socket, err := local.SyscallConn()
	if err != nil {
		return nil, nil, err
	}
	var caller localCaller
	controlErr := socket.Control(func(fd uintptr) { caller.Ucred, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	return conn, caller, errors.Join(controlErr, err)
}

func (s transportSecurity) Clone() credentials.TransportCredentials {
	return transportSecurity{s.TransportCredentials.Clone()}
}

func callerOf(ctx context.Context) string {
	from, _ := peer.FromContext(ctx)
	switch info := from.AuthInfo.(type) {
	case localCaller:
		return fmt.Sprintf("uid %d pid %d", info.Uid, info.Pid)
	case credentials.TLSInfo:
		certificate := info.State.PeerCertificates[0]
		name := certificate.Subject.String()
		if name == "" {
			name = fmt.Sprint(certificate.DNSNames, certificate.URIs)
		}
		return fmt.Sprintf("%s at %s", name, from.Addr)
	}
	return from.Addr.String()
}

func splitMethod(full string) (service, method string) {
	service, method, _ = strings.Cut(strings.TrimPrefix(full, "/"), "/")
	return service, method
}

// observeUnary counts every call, and logs each that may change something.
func (d *Daemon) observeUnary(ctx context.Context, request any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
	began := time.Now()
	response, err := handle(ctx, request)
	took, outcome := time.Since(began), status.Convert(err)
	service, method := splitMethod(info.FullMethod)
	d.metrics.CountCall(service, method, outcome.Code().String())
	d.metrics.TimeCall(service, method, took)
	if strings.HasPrefix(method, "Get") || strings.HasPrefix(method, "List") || strings.HasPrefix(method, "Stats") || strings.HasPrefix(method, "Check") {
		return response, err
	}
	fields := []zap.Field{
		zap.String("method", service+"/"+method), zap.String("from", callerOf(ctx)),
		zap.Reflect("request", redacted(request.(proto.Message))), zap.Duration("took", took),
	}
	if err != nil {
		d.log.Warn("change refused", append(fields, zap.Stringer("code", outcome.Code()), zap.String("error", outcome.Message()))...)
	} else {
		d.log.Info("change", fields...)
	}
	return response, err
}

func (d *Daemon) observeStream(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handle grpc.StreamHandler) error {
	err := handle(server, stream)
	service, method := splitMethod(info.FullMethod)
	d.metrics.CountCall(service, method, status.Code(err).String())
	return err
}

// isOPISecret takes every field of bytes for a key, since OPI marks none.
func isOPISecret(field protoreflect.FieldDescriptor) bool {
	return field.Kind() == protoreflect.BytesKind && strings.HasPrefix(string(field.FullName()), "opi_api.")
}

// redacted is a request as JSON, without the fields that its definition marks as secret.
func redacted(request proto.Message) json.RawMessage {
	request = proto.Clone(request)
	_ = protorange.Range(request.ProtoReflect(), func(at protopath.Values) error {
		if message, ok := at.Index(-1).Value.Interface().(protoreflect.Message); ok {
			message.Range(func(field protoreflect.FieldDescriptor, _ protoreflect.Value) bool {
				if field.Options().(*descriptorpb.FieldOptions).GetDebugRedact() || isOPISecret(field) {
					message.Clear(field)
				}
				return true
			})
		}
		return nil
	})
	text, _ := protojson.MarshalOptions{UseProtoNames: true}.Marshal(request) // It was just decoded, so it is valid.
	return text
}
