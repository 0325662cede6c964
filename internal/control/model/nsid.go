package model

import (
	"slices"
	"time"

	"github.com/google/uuid"
)

// nsidQuarantine lets a host that has seen a namespace go finish with it.
const nsidQuarantine = time.Minute

const rescanAdvice = "resume it if it is paused, or have it rescan its namespaces"

// slotWatcher is a front end that can tell which slots its host may still take for a disk.
type slotWatcher interface{ knownSlots() uint64 }

// slotSet has bit n-1 for slot n.
type slotSet uint64

func (s slotSet) has(slot uint32) bool { return s>>(slot-1)&1 != 0 }

func (d *device) knownSlots() slotSet {
	d.frontMu.RLock()
	defer d.frontMu.RUnlock()
	if front, ok := d.front.(slotWatcher); ok {
		return slotSet(front.knownSlots())
	}
	return 0
}

// chooseNSID checks the id that a caller wants. If that is zero, it returns the lowest that is not in quarantine,
// or else the one that has been there longest. It never returns one that the host has not seen another volume
// leave, since the host would send that volume's writes to this one.
func (m *Model) chooseNSID(d *device, id uuid.UUID, wanted uint32) (uint32, error) {
	known := d.knownSlots()
	m.mu.Lock()
	defer m.mu.Unlock()
	former, most := d.record.Quarantined, d.kind.maxVolumes
	quarantined := func(nsid uint32) bool { return former[nsid].ID != id && time.Since(former[nsid].At) <= nsidQuarantine }
	unseen := func(nsid uint32) bool {
		last, used := former[nsid]
		return used && last.ID != id && known.has(nsid)
	}
	switch {
	case d.kind.isItsVolume && d.volumes[1] == nil && unseen(1):
		return 0, Errorf(FailedPrecondition, "the host of device %s still takes it for volume %s; unplug it there first", d.name, former[1].ID)
	case d.kind.isItsVolume && d.volumes[1] == nil && wanted <= 1:
		return 1, nil
	case wanted == 0:
	case wanted > most:
		return 0, Invalidf("nsid", "the highest is %d", most)
	case d.volumes[wanted] != nil:
		return 0, Errorf(AlreadyExists, "volume %s has NSID %d on device %s", d.volumes[wanted].id, wanted, d.name)
	case unseen(wanted):
		return 0, Errorf(FailedPrecondition, "the host of device %s may still take NSID %d for volume %s; %s", d.name, wanted, former[wanted].ID, rescanAdvice)
	case quarantined(wanted):
		return 0, Errorf(FailedPrecondition, "the host of device %s may still take NSID %d for volume %s; try again in a minute", d.name, wanted, former[wanted].ID)
	default:
		return wanted, nil
	}
	var recent []uint32
	for nsid := uint32(1); nsid <= most; nsid++ {
		switch {
		case d.volumes[nsid] != nil, unseen(nsid):
		case !quarantined(nsid):
			return nsid, nil
		default:
			recent = append(recent, nsid)
		}
	}
	if recent == nil && len(d.volumes) < int(most) {
		return 0, Errorf(FailedPrecondition, "the host of device %s may still take every free NSID for a volume that was detached; %s", d.name, rescanAdvice)
	}
	if recent == nil {
		return 0, Errorf(Exhausted, "device %s has its limit of %d volumes", d.name, most)
	}
	return slices.MinFunc(recent, func(a, b uint32) int { return former[a].At.Compare(former[b].At) }), nil
}
