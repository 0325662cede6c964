package opi

import (
	"cmp"
	"math"

	pb "github.com/opiproject/opi-api/storage/v1alpha1/gen/go"

	"github.com/npid-project/npid/internal/control/model"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

var virtioKind = kind{new(pb.VirtioBlk), []string{"max_limit"}, admitVirtio}

func admitVirtio(_ *Service, o, _ *object) error {
	drive := o.message.(*pb.VirtioBlk)
	if drive.PcieId.GetVirtualFunction().GetValue() > 0 {
		return unimplemented("pcie_id.virtual_function", "a virtio-blk drive is a physical function")
	}
	return cmp.Or(checkFunction("pcie_id", drive.PcieId), requireRef(o), checkRange("max_io_qps", drive.MaxIoQps, math.MaxUint16),
		checkLimits("min_limit", drive.MinLimit, "max_limit", drive.MaxLimit))
}

func (s *Service) virtioDevice(drive *pb.VirtioBlk) (*model.DeviceRequest, error) {
	return s.model.VirtioDevice("pcie_id", &npidv1.VirtioBlkSpec{
		PhysicalId: uint32(drive.PcieId.PhysicalFunction.Value), MaxQueues: uint32(drive.MaxIoQps),
	})
}
