package opi

import (
	"math"
	"slices"

	"github.com/google/uuid"
	pb "github.com/opiproject/opi-api/storage/v1alpha1/gen/go"
	"google.golang.org/protobuf/proto"

	"github.com/npid-project/npid/bdev"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// describe returns objects as a caller sees them, with what the model says of them now.
func (s *Service) describe(all ...*object) (messages []proto.Message) {
	devices, volumes := s.model.Origins()
	for _, o := range all {
		message := proto.Clone(o.message)
		switch m := message.(type) {
		case *pb.NvmeController:
			d, _ := s.model.Device(devices[o.name])
			m.Status = &pb.NvmeControllerStatus{Active: d != nil && d.State != npidv1.DeviceState_DEVICE_STATE_FAILED && !o.Deleting}
		case *pb.NvmeNamespace:
			v, _ := s.model.Volume(volumes[o.name])
			if m.Status = namespaceStatus(o, v); v != nil {
				m.Spec.HostNsid = int32(v.Nsid)
			}
		}
		messages = append(messages, message)
	}
	return messages
}

func namespaceStatus(o *object, v *npidv1.Volume) *pb.NvmeNamespaceStatus {
	status := &pb.NvmeNamespaceStatus{State: pb.NvmeNamespaceStatus_STATE_DISABLED, OperState: pb.NvmeNamespaceStatus_OPER_STATE_OFFLINE}
	switch state := v.GetState(); {
	case o.Deleting:
		status.State = pb.NvmeNamespaceStatus_STATE_DELETING
	case state == npidv1.VolumeState_VOLUME_STATE_ONLINE, state == npidv1.VolumeState_VOLUME_STATE_DEGRADED:
		status.State, status.OperState = pb.NvmeNamespaceStatus_STATE_ENABLED, pb.NvmeNamespaceStatus_OPER_STATE_ONLINE
	case isAttached(v):
		status.State = pb.NvmeNamespaceStatus_STATE_ENABLED
	}
	return status
}

// stats adds up the counters of the exported volumes whose I/O passes through an object.
func (s *Service) stats(collection, name string) (*pb.VolumeStats, error) {
	p := s.plan.Load()
	if _, err := p.all.find("name", name, collection); err != nil {
		return nil, err
	}
	var sum bdev.Stats
	_, volumes := s.model.Origins()
	for export, id := range volumes {
		if slices.Contains(p.uses(export), name) && (collection != remotes || p.bases[export].remote == name) {
			s.addStats(&sum, id)
		}
	}
	read, write, unmap := sum[bdev.OperationRead], sum[bdev.OperationWrite], sum[bdev.OperationDeallocate]
	ticks := func(of bdev.OperationStats) int32 { return wrap(uint64(of.Time.Microseconds())) }
	return &pb.VolumeStats{
		ReadOpsCount: wrap(read.Commands), ReadBytesCount: wrap(read.Bytes), ReadLatencyTicks: ticks(read),
		WriteOpsCount: wrap(write.Commands), WriteBytesCount: wrap(write.Bytes), WriteLatencyTicks: ticks(write),
		UnmapOpsCount: wrap(unmap.Commands), UnmapBytesCount: wrap(unmap.Bytes), UnmapLatencyTicks: ticks(unmap),
	}, nil
}

func (s *Service) addStats(sum *bdev.Stats, id uuid.UUID) {
	devices, _ := s.model.MeasureSome("", id) // It may just have been detached.
	for _, d := range devices {
		for _, v := range d.Volumes {
			if v.ID != id.String() || v.Commands == nil {
				continue
			}
			for operation, counts := range v.Commands {
				sum[operation].Commands += counts.Commands
				sum[operation].Bytes += counts.Bytes
				sum[operation].Time += counts.Time
			}
		}
	}
}

// wrap fits a counter into OPI's 32 signed bits. It is never negative, since the bridges give -1 for "unknown".
func wrap(count uint64) int32 { return int32(count & math.MaxInt32) }
