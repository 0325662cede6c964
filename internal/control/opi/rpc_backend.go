package opi

import (
	"context"

	pb "github.com/opiproject/opi-api/storage/v1alpha1/gen/go"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/npid-project/npid/internal/control/model"
)

type remoteService struct {
	*Service
	pb.UnimplementedNvmeRemoteControllerServiceServer
}

func (s remoteService) CreateNvmeRemoteController(ctx context.Context, r *pb.CreateNvmeRemoteControllerRequest) (*pb.NvmeRemoteController, error) {
	return create(ctx, s.Service, "", remotes, r.NvmeRemoteControllerId, r.NvmeRemoteController)
}

func (s remoteService) DeleteNvmeRemoteController(ctx context.Context, r *pb.DeleteNvmeRemoteControllerRequest) (*emptypb.Empty, error) {
	return s.remove(ctx, remotes, r)
}

func (s remoteService) UpdateNvmeRemoteController(ctx context.Context, r *pb.UpdateNvmeRemoteControllerRequest) (*pb.NvmeRemoteController, error) {
	return update(ctx, s.Service, remotes, r.NvmeRemoteController, r)
}

func (s remoteService) ListNvmeRemoteControllers(_ context.Context, r *pb.ListNvmeRemoteControllersRequest) (*pb.ListNvmeRemoteControllersResponse, error) {
	page, next, err := list[*pb.NvmeRemoteController](s.Service, "", remotes, r)
	return &pb.ListNvmeRemoteControllersResponse{NvmeRemoteControllers: page, NextPageToken: next}, err
}

func (s remoteService) GetNvmeRemoteController(_ context.Context, r *pb.GetNvmeRemoteControllerRequest) (*pb.NvmeRemoteController, error) {
	return get[*pb.NvmeRemoteController](s.Service, remotes, r.Name)
}

func (s remoteService) StatsNvmeRemoteController(_ context.Context, r *pb.StatsNvmeRemoteControllerRequest) (*pb.StatsNvmeRemoteControllerResponse, error) {
	stats, err := s.stats(remotes, r.Name)
	return &pb.StatsNvmeRemoteControllerResponse{Stats: stats}, err
}

func (remoteService) ResetNvmeRemoteController(context.Context, *pb.ResetNvmeRemoteControllerRequest) (*emptypb.Empty, error) {
	return nil, unimplemented("name", "npid resets a connection by itself, when that fails")
}

func (s remoteService) ListNvmeRemoteNamespaces(ctx context.Context, r *pb.ListNvmeRemoteNamespacesRequest) (*pb.ListNvmeRemoteNamespacesResponse, error) {
	all, err := s.listRemoteNamespaces(ctx, r.Parent)
	if err != nil {
		return nil, err
	}
	page, next, err := paginate(all, r.Parent+"/"+remoteNamespaces, r)
	return &pb.ListNvmeRemoteNamespacesResponse{NvmeRemoteNamespaces: page, NextPageToken: next}, err
}

func (s remoteService) GetNvmeRemoteNamespace(ctx context.Context, r *pb.GetNvmeRemoteNamespaceRequest) (*pb.NvmeRemoteNamespace, error) {
	remote, _ := parseRemoteNamespace(r.Name)
	if remote == "" || remote != rootOf(r.Name) {
		return nil, model.Invalidf("name", "want a name such as %s/nvme0/%s/nvme0n1", remotes, remoteNamespaces)
	}
	all, err := s.listRemoteNamespaces(ctx, remote)
	if err != nil {
		return nil, err
	}
	for _, namespace := range all {
		if namespace.Name == r.Name {
			return namespace, nil
		}
	}
	return nil, model.Errorf(model.NotFound, "there is no %s", r.Name)
}

func (s remoteService) CreateNvmePath(ctx context.Context, r *pb.CreateNvmePathRequest) (*pb.NvmePath, error) {
	return create(ctx, s.Service, r.Parent, paths, r.NvmePathId, r.NvmePath)
}

func (s remoteService) DeleteNvmePath(ctx context.Context, r *pb.DeleteNvmePathRequest) (*emptypb.Empty, error) {
	return s.remove(ctx, paths, r)
}

func (s remoteService) UpdateNvmePath(ctx context.Context, r *pb.UpdateNvmePathRequest) (*pb.NvmePath, error) {
	return update(ctx, s.Service, paths, r.NvmePath, r)
}

func (s remoteService) ListNvmePaths(_ context.Context, r *pb.ListNvmePathsRequest) (*pb.ListNvmePathsResponse, error) {
	page, next, err := list[*pb.NvmePath](s.Service, r.Parent, paths, r)
	return &pb.ListNvmePathsResponse{NvmePaths: page, NextPageToken: next}, err
}

func (s remoteService) GetNvmePath(_ context.Context, r *pb.GetNvmePathRequest) (*pb.NvmePath, error) {
	return get[*pb.NvmePath](s.Service, paths, r.Name)
}

func (remoteService) StatsNvmePath(context.Context, *pb.StatsNvmePathRequest) (*pb.StatsNvmePathResponse, error) {
	return nil, unimplemented("name", "npid counts reads and writes by volume; ask the remote controller")
}
