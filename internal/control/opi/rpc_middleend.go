package opi

import (
	"context"

	pb "github.com/opiproject/opi-api/storage/v1alpha1/gen/go"
	"google.golang.org/protobuf/types/known/emptypb"
)

type encryptionService struct {
	*Service
	pb.UnimplementedMiddleendEncryptionServiceServer
}

func (s encryptionService) CreateEncryptedVolume(ctx context.Context, r *pb.CreateEncryptedVolumeRequest) (*pb.EncryptedVolume, error) {
	return create(ctx, s.Service, "", encryptedVolumes, r.EncryptedVolumeId, r.EncryptedVolume)
}

func (s encryptionService) DeleteEncryptedVolume(ctx context.Context, r *pb.DeleteEncryptedVolumeRequest) (*emptypb.Empty, error) {
	return s.remove(ctx, encryptedVolumes, r)
}

func (s encryptionService) UpdateEncryptedVolume(ctx context.Context, r *pb.UpdateEncryptedVolumeRequest) (*pb.EncryptedVolume, error) {
	return update(ctx, s.Service, encryptedVolumes, r.EncryptedVolume, r)
}

func (s encryptionService) ListEncryptedVolumes(_ context.Context, r *pb.ListEncryptedVolumesRequest) (*pb.ListEncryptedVolumesResponse, error) {
	page, next, err := list[*pb.EncryptedVolume](s.Service, "", encryptedVolumes, r)
	return &pb.ListEncryptedVolumesResponse{EncryptedVolumes: page, NextPageToken: next}, err
}

func (s encryptionService) GetEncryptedVolume(_ context.Context, r *pb.GetEncryptedVolumeRequest) (*pb.EncryptedVolume, error) {
	return get[*pb.EncryptedVolume](s.Service, encryptedVolumes, r.Name)
}

func (s encryptionService) StatsEncryptedVolume(_ context.Context, r *pb.StatsEncryptedVolumeRequest) (*pb.StatsEncryptedVolumeResponse, error) {
	stats, err := s.stats(encryptedVolumes, r.Name)
	return &pb.StatsEncryptedVolumeResponse{Stats: stats}, err
}

type qosService struct {
	*Service
	pb.UnimplementedMiddleendQosVolumeServiceServer
}

func (s qosService) CreateQosVolume(ctx context.Context, r *pb.CreateQosVolumeRequest) (*pb.QosVolume, error) {
	return create(ctx, s.Service, "", qosVolumes, r.QosVolumeId, r.QosVolume)
}

func (s qosService) DeleteQosVolume(ctx context.Context, r *pb.DeleteQosVolumeRequest) (*emptypb.Empty, error) {
	return s.remove(ctx, qosVolumes, r)
}

func (s qosService) UpdateQosVolume(ctx context.Context, r *pb.UpdateQosVolumeRequest) (*pb.QosVolume, error) {
	return update(ctx, s.Service, qosVolumes, r.QosVolume, r)
}

func (s qosService) ListQosVolumes(_ context.Context, r *pb.ListQosVolumesRequest) (*pb.ListQosVolumesResponse, error) {
	page, next, err := list[*pb.QosVolume](s.Service, "", qosVolumes, r)
	return &pb.ListQosVolumesResponse{QosVolumes: page, NextPageToken: next}, err
}

func (s qosService) GetQosVolume(_ context.Context, r *pb.GetQosVolumeRequest) (*pb.QosVolume, error) {
	return get[*pb.QosVolume](s.Service, qosVolumes, r.Name)
}

func (s qosService) StatsQosVolume(_ context.Context, r *pb.StatsQosVolumeRequest) (*pb.StatsQosVolumeResponse, error) {
	stats, err := s.stats(qosVolumes, r.Name)
	return &pb.StatsQosVolumeResponse{Stats: stats}, err
}
