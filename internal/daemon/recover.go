package daemon

import (
	"context"

	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

func (d *Daemon) recoverUnary(ctx context.Context, request any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (_ any, err error) {
	defer d.recoverCall(info.FullMethod, &err)
	return handle(ctx, request)
}

func (d *Daemon) recoverStream(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handle grpc.StreamHandler) (err error) {
	defer d.recoverCall(info.FullMethod, &err)
	return handle(server, stream)
}

// recoverCall, when deferred, has a panic fail its own call and not the hosts' I/O.
func (d *Daemon) recoverCall(method string, err *error) {
	if cause := recover(); cause != nil {
		d.log.Error("a call panicked", zap.String("method", method), zap.Any("panic", cause), zap.Stack("stack"))
		*err = status.Error(codes.Internal, "the call met a bug in the daemon; its log has the details")
	}
}
