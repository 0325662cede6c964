package model

import (
	"cmp"
	"strconv"
	"strings"

	"google.golang.org/protobuf/proto"

	npidv1 "github.com/npid-project/npid/proto/npid/v1"
	"github.com/npid-project/npid/vhost"
)

const virtioPrefix = "virtio"

// VirtioDevice checks a request's virtio-blk disk. Errors name its fields under field.
func (m *Model) VirtioDevice(field string, virtio *npidv1.VirtioBlkSpec) (*DeviceRequest, error) {
	switch {
	case virtio.PhysicalId > maxFunctionID:
		return nil, Invalidf(field+".physical_id", "the highest is %d", maxFunctionID)
	case m.qemu != nil && int(virtio.PhysicalId) >= m.qemu.Slots():
		return nil, Invalidf(field+".physical_id", "%d is past the last bus; qmp.buses has %d slots", virtio.PhysicalId, m.qemu.Slots())
	case virtio.MaxQueues > vhost.MaxQueues:
		return nil, Invalidf(field+".max_queues", "the most is %d", vhost.MaxQueues)
	}
	owners := &npidv1.PcieSpec{Owner: virtio.Owner, Group: virtio.Group}
	if err := resolveOwner(field, owners); err != nil {
		return nil, err
	}
	virtio.Owner, virtio.Group = owners.Owner, owners.Group
	return &DeviceRequest{name: virtioName(virtio.PhysicalId), spec: &npidv1.DeviceSpec{Kind: &npidv1.DeviceSpec_VirtioBlk{VirtioBlk: virtio}}}, nil
}

func (m *Model) withVirtioDefaults(spec *npidv1.DeviceSpec) *npidv1.DeviceSpec {
	spec = proto.CloneOf(spec)
	virtio := spec.GetVirtioBlk()
	virtio.MaxQueues = cmp.Or(virtio.MaxQueues, uint32(min(m.config.Devices.MaxQueues, vhost.MaxQueues)))
	return spec
}

func mergeVirtio(present, wanted *npidv1.DeviceSpec) (*npidv1.DeviceSpec, error) {
	have, want := present.GetVirtioBlk(), wanted.GetVirtioBlk()
	if cmp.Or(want.MaxQueues, have.MaxQueues) != have.MaxQueues ||
		cmp.Or(want.Owner, have.Owner) != have.Owner || cmp.Or(want.Group, have.Group) != have.Group {
		return nil, Errorf(AlreadyExists, "device %s has another max_queues, owner or group; delete it to change them", virtioName(have.PhysicalId))
	}
	return present, nil
}

func virtioName(number uint32) string { return virtioPrefix + strconv.Itoa(int(number)) }

func virtioNumber(name string) int {
	number, err := strconv.ParseUint(strings.TrimPrefix(name, virtioPrefix), 10, 16)
	if err != nil || name != virtioName(uint32(number)) {
		return -1
	}
	return int(number)
}
