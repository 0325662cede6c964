package model

import (
	"slices"
	"time"

	"github.com/google/uuid"
)

// nsidQuarantine is long enough for a host to notice that a namespace has gone.
// Before then, it would send one volume's writes to the next holder of the id.
const nsidQuarantine = time.Minute

// chooseNSID checks the id that a caller wants. If that is zero, it returns the
// lowest that is not in quarantine, or else the one that has been there longest.
func (m *Model) chooseNSID(d *device, id uuid.UUID, wanted uint32) (uint32, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	former, most := d.record.Quarantined, d.kind.maxVolumes
	quarantined := func(nsid uint32) bool { return former[nsid].ID != id && time.Since(former[nsid].At) <= nsidQuarantine }
	switch {
	case wanted == 0:
	case wanted > most:
		return 0, Invalidf("nsid", "the highest is %d", most)
	case d.volumes[wanted] != nil:
		return 0, Errorf(AlreadyExists, "volume %s has NSID %d on device %s", d.volumes[wanted].id, wanted, d.name)
	case quarantined(wanted):
		return 0, Errorf(FailedPrecondition, "the host of device %s may still take NSID %d for volume %s; try again in a minute", d.name, wanted, former[wanted].ID)
	default:
		return wanted, nil
	}
	var recent []uint32
	for nsid := uint32(1); nsid <= most; nsid++ {
		switch {
		case d.volumes[nsid] != nil:
		case !quarantined(nsid):
			return nsid, nil
		default:
			recent = append(recent, nsid)
		}
	}
	if recent == nil {
		return 0, Errorf(Exhausted, "device %s has its limit of %d volumes", d.name, most)
	}
	return slices.MinFunc(recent, func(a, b uint32) int { return former[a].At.Compare(former[b].At) }), nil
}
