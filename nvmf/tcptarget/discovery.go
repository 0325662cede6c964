package tcptarget

import (
	"maps"
	"net/netip"
	"slices"
	"strconv"

	"github.com/npid-project/npid/nvme"
)

// treqFlowControlOptional says that a host may turn off submission queue flow control (NVMe 2.1, Discovery Log Page).
const treqFlowControlOptional = 1 << 2

// discoveryLog lists each way to each subsystem that the host may use (NVMe 2.1, Discovery Log Page).
func (a *association) discoveryLog() []byte {
	s := a.admin.server
	s.mu.Lock()
	var entries []nvme.DiscoveryEntry
	for _, nqn := range slices.Sorted(maps.Keys(s.exports)) {
		access := &s.exports[nqn].access
		if nqn == nvme.DiscoveryNQN || !access.admits(a.hostNQN) {
			continue
		}
		for _, port := range s.ports {
			if address, ok := port.seenFrom(a.admin.local); ok && access.offers(port) {
				entries = append(entries, port.entry(nqn, address))
			}
		}
	}
	header := nvme.DiscoveryHeader{Generation: s.generation, Records: uint64(len(entries))}
	s.mu.Unlock()
	return append(nvme.Marshal(&header), nvme.Marshal(entries)...)
}

// seenFrom returns the port's address for a host that has reached us at local.
func (p *Port) seenFrom(local netip.Addr) (address netip.Addr, reachable bool) {
	address = p.address.Addr()
	if !address.IsUnspecified() {
		return address, true
	}
	return local, address.Is6() || local.Is4()
}

func (p *Port) entry(nqn string, address netip.Addr) nvme.DiscoveryEntry {
	entry := nvme.DiscoveryEntry{
		TRTYPE: nvme.TransportTCP, ADRFAM: nvme.FamilyIPv4, SUBTYPE: nvme.SubtypeNVM, TREQ: treqFlowControlOptional,
		PORTID: p.id, CNTLID: nvme.AnyController, ASQSZ: queueEntries,
	}
	if address.Is6() {
		entry.ADRFAM = nvme.FamilyIPv6
	}
	nvme.PutASCII(entry.TRADDR[:], address.WithZone("").String())
	nvme.PutASCII(entry.TRSVCID[:], strconv.Itoa(int(p.address.Port())))
	copy(entry.SUBNQN[:], nqn)
	return entry
}

func (a *association) discoveryChanged() {
	if a.admin.phase == phaseOpen {
		a.controller.DiscoveryChanged()
	}
}
