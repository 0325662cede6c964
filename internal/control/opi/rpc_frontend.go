package opi

import (
	"context"

	pb "github.com/opiproject/opi-api/storage/v1alpha1/gen/go"
	"google.golang.org/protobuf/types/known/emptypb"
)

type nvmeService struct {
	*Service
	pb.UnimplementedFrontendNvmeServiceServer
}

func (s nvmeService) CreateNvmeSubsystem(ctx context.Context, r *pb.CreateNvmeSubsystemRequest) (*pb.NvmeSubsystem, error) {
	return create(ctx, s.Service, "", subsystems, r.NvmeSubsystemId, r.NvmeSubsystem)
}

func (s nvmeService) DeleteNvmeSubsystem(ctx context.Context, r *pb.DeleteNvmeSubsystemRequest) (*emptypb.Empty, error) {
	return s.remove(ctx, subsystems, r)
}

func (s nvmeService) UpdateNvmeSubsystem(ctx context.Context, r *pb.UpdateNvmeSubsystemRequest) (*pb.NvmeSubsystem, error) {
	return update(ctx, s.Service, subsystems, r.NvmeSubsystem, r)
}

func (s nvmeService) ListNvmeSubsystems(_ context.Context, r *pb.ListNvmeSubsystemsRequest) (*pb.ListNvmeSubsystemsResponse, error) {
	page, next, err := list[*pb.NvmeSubsystem](s.Service, "", subsystems, r)
	return &pb.ListNvmeSubsystemsResponse{NvmeSubsystems: page, NextPageToken: next}, err
}

func (s nvmeService) GetNvmeSubsystem(_ context.Context, r *pb.GetNvmeSubsystemRequest) (*pb.NvmeSubsystem, error) {
	return get[*pb.NvmeSubsystem](s.Service, subsystems, r.Name)
}

func (s nvmeService) StatsNvmeSubsystem(_ context.Context, r *pb.StatsNvmeSubsystemRequest) (*pb.StatsNvmeSubsystemResponse, error) {
	stats, err := s.stats(subsystems, r.Name)
	return &pb.StatsNvmeSubsystemResponse{Stats: stats}, err
}

func (s nvmeService) CreateNvmeController(ctx context.Context, r *pb.CreateNvmeControllerRequest) (*pb.NvmeController, error) {
	return create(ctx, s.Service, r.Parent, controllers, r.NvmeControllerId, r.NvmeController)
}

func (s nvmeService) DeleteNvmeController(ctx context.Context, r *pb.DeleteNvmeControllerRequest) (*emptypb.Empty, error) {
	return s.remove(ctx, controllers, r)
}

func (s nvmeService) UpdateNvmeController(ctx context.Context, r *pb.UpdateNvmeControllerRequest) (*pb.NvmeController, error) {
	return update(ctx, s.Service, controllers, r.NvmeController, r)
}

func (s nvmeService) ListNvmeControllers(_ context.Context, r *pb.ListNvmeControllersRequest) (*pb.ListNvmeControllersResponse, error) {
	page, next, err := list[*pb.NvmeController](s.Service, r.Parent, controllers, r)
	return &pb.ListNvmeControllersResponse{NvmeControllers: page, NextPageToken: next}, err
}

func (s nvmeService) GetNvmeController(_ context.Context, r *pb.GetNvmeControllerRequest) (*pb.NvmeController, error) {
	return get[*pb.NvmeController](s.Service, controllers, r.Name)
}

func (s nvmeService) StatsNvmeController(_ context.Context, r *pb.StatsNvmeControllerRequest) (*pb.StatsNvmeControllerResponse, error) {
	stats, err := s.stats(controllers, r.Name)
	return &pb.StatsNvmeControllerResponse{Stats: stats}, err
}

func (s nvmeService) CreateNvmeNamespace(ctx context.Context, r *pb.CreateNvmeNamespaceRequest) (*pb.NvmeNamespace, error) {
	return create(ctx, s.Service, r.Parent, namespaces, r.NvmeNamespaceId, r.NvmeNamespace)
}

func (s nvmeService) DeleteNvmeNamespace(ctx context.Context, r *pb.DeleteNvmeNamespaceRequest) (*emptypb.Empty, error) {
	return s.remove(ctx, namespaces, r)
}

func (s nvmeService) UpdateNvmeNamespace(ctx context.Context, r *pb.UpdateNvmeNamespaceRequest) (*pb.NvmeNamespace, error) {
	return update(ctx, s.Service, namespaces, r.NvmeNamespace, r)
}

func (s nvmeService) ListNvmeNamespaces(_ context.Context, r *pb.ListNvmeNamespacesRequest) (*pb.ListNvmeNamespacesResponse, error) {
	page, next, err := list[*pb.NvmeNamespace](s.Service, r.Parent, namespaces, r)
	return &pb.ListNvmeNamespacesResponse{NvmeNamespaces: page, NextPageToken: next}, err
}

func (s nvmeService) GetNvmeNamespace(_ context.Context, r *pb.GetNvmeNamespaceRequest) (*pb.NvmeNamespace, error) {
	return get[*pb.NvmeNamespace](s.Service, namespaces, r.Name)
}

func (s nvmeService) StatsNvmeNamespace(_ context.Context, r *pb.StatsNvmeNamespaceRequest) (*pb.StatsNvmeNamespaceResponse, error) {
	stats, err := s.stats(namespaces, r.Name)
	return &pb.StatsNvmeNamespaceResponse{Stats: stats}, err
}

type virtioService struct {
	*Service
	pb.UnimplementedFrontendVirtioBlkServiceServer
}

func (s virtioService) CreateVirtioBlk(ctx context.Context, r *pb.CreateVirtioBlkRequest) (*pb.VirtioBlk, error) {
	return create(ctx, s.Service, "", virtioBlks, r.VirtioBlkId, r.VirtioBlk)
}

func (s virtioService) DeleteVirtioBlk(ctx context.Context, r *pb.DeleteVirtioBlkRequest) (*emptypb.Empty, error) {
	return s.remove(ctx, virtioBlks, r)
}

func (s virtioService) UpdateVirtioBlk(ctx context.Context, r *pb.UpdateVirtioBlkRequest) (*pb.VirtioBlk, error) {
	return update(ctx, s.Service, virtioBlks, r.VirtioBlk, r)
}

func (s virtioService) ListVirtioBlks(_ context.Context, r *pb.ListVirtioBlksRequest) (*pb.ListVirtioBlksResponse, error) {
	page, next, err := list[*pb.VirtioBlk](s.Service, "", virtioBlks, r)
	return &pb.ListVirtioBlksResponse{VirtioBlks: page, NextPageToken: next}, err
}

func (s virtioService) GetVirtioBlk(_ context.Context, r *pb.GetVirtioBlkRequest) (*pb.VirtioBlk, error) {
	return get[*pb.VirtioBlk](s.Service, virtioBlks, r.Name)
}

func (s virtioService) StatsVirtioBlk(_ context.Context, r *pb.StatsVirtioBlkRequest) (*pb.StatsVirtioBlkResponse, error) {
	stats, err := s.stats(virtioBlks, r.Name)
	return &pb.StatsVirtioBlkResponse{Stats: stats}, err
}
