package api

import (
	"cmp"
	"context"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/npid-project/npid/internal/control/model"
)

var usualCodes = map[model.Kind]codes.Code{
	model.Internal:           codes.Internal,
	model.Invalid:            codes.InvalidArgument,
	model.NotFound:           codes.NotFound,
	model.AlreadyExists:      codes.AlreadyExists,
	model.FailedPrecondition: codes.FailedPrecondition,
	model.Exhausted:          codes.ResourceExhausted,
	model.Unavailable:        codes.Unavailable,
	model.Unreachable:        codes.Unavailable,
	model.PermissionDenied:   codes.PermissionDenied,
	model.Canceled:           codes.Canceled,
	model.DeadlineExceeded:   codes.DeadlineExceeded,
}

// WithCodes returns a registrar for a face whose methods return the model's errors as they are.
// Callers and the server's interceptors see gRPC's codes. exceptions replaces some of the usual ones.
func WithCodes(server grpc.ServiceRegistrar, exceptions map[model.Kind]codes.Code) grpc.ServiceRegistrar {
	return coder{server, exceptions}
}

type coder struct {
	server     grpc.ServiceRegistrar
	exceptions map[model.Kind]codes.Code
}

func (c coder) status(err error) error {
	if _, coded := status.FromError(err); coded {
		return err
	}
	kind := model.KindOf(err)
	return status.Error(cmp.Or(c.exceptions[kind], usualCodes[kind], codes.Internal), err.Error())
}

func (c coder) RegisterService(original *grpc.ServiceDesc, face any) {
	service := *original
	service.Methods, service.Streams = slices.Clone(service.Methods), slices.Clone(service.Streams)
	for i, method := range original.Methods {
		service.Methods[i].Handler = func(face any, ctx context.Context, decode func(any) error, outer grpc.UnaryServerInterceptor) (any, error) {
			return method.Handler(face, ctx, decode, c.inside(outer))
		}
	}
	for i, stream := range original.Streams {
		service.Streams[i].Handler = func(face any, s grpc.ServerStream) error { return c.status(stream.Handler(face, s)) }
	}
	c.server.RegisterService(&service, face)
}

// inside returns an interceptor that runs between outer, which may be nil, and the method.
func (c coder) inside(outer grpc.UnaryServerInterceptor) grpc.UnaryServerInterceptor {
	return func(ctx context.Context, request any, info *grpc.UnaryServerInfo, method grpc.UnaryHandler) (any, error) {
		coded := func(ctx context.Context, request any) (any, error) {
			response, err := method(ctx, request)
			return response, c.status(err)
		}
		if outer == nil {
			return coded(ctx, request)
		}
		return outer(ctx, request, info, coded)
	}
}
