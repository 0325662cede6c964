package tcp

import (
	"bytes"
	"errors"
	"testing"

	"github.com/npid-project/npid/nvme"
)

// discoveryLog returns a log whose records all have its generation as their port.
func discoveryLog(generation uint16, records int) []byte {
	log := nvme.Marshal(&nvme.DiscoveryHeader{Generation: uint64(generation), Records: uint64(records)})
	return append(log, bytes.Repeat(nvme.Marshal(&nvme.DiscoveryEntry{PORTID: generation}), records)...)
}

func TestDiscoveryLogIsOfOneGeneration(t *testing.T) {
	for changeAt := range 3 {
		reads, log := 0, discoveryLog(1, 2)
		entries, err := readDiscoveryLog(nvme.DiscoveryHeaderBytes, func(into []byte) error {
			half := copy(into[:len(into)/2], log)
			if reads++; reads == changeAt+1 { // The log changes in the middle of this read.
				log = discoveryLog(2, 3)
			}
			copy(into[half:], log[half:])
			return nil
		})
		must(t, err)
		if len(entries) == 0 || len(entries) != int(entries[0].PORTID)+1 || entries[0] != entries[len(entries)-1] {
			t.Errorf("a change in read %d gave %d mixed entries", changeAt, len(entries))
		}
	}
}

func TestDiscoveryLogThatFitsOneCommandIsReadLast(t *testing.T) {
	var last int
	log := discoveryLog(1, 2)
	entries, err := readDiscoveryLog(len(log), func(into []byte) error {
		last = copy(into, log)
		return nil
	})
	if err != nil || len(entries) != 2 || last != len(log) {
		t.Errorf("%d entries, error %v, and a last read of %d bytes", len(entries), err, last)
	}
}

func TestDiscoveryLogEdges(t *testing.T) {
	var generation uint16
	for name, c := range map[string]struct {
		log   func() []byte
		fails bool
	}{
		"empty":          {func() []byte { return discoveryLog(1, 0) }, false},
		"never settles":  {func() []byte { generation++; return discoveryLog(generation, 1) }, true},
		"endless":        {func() []byte { return nvme.Marshal(&nvme.DiscoveryHeader{Records: 1 << 60}) }, true},
		"unknown format": {func() []byte { return nvme.Marshal(&nvme.DiscoveryHeader{Format: 1}) }, true},
	} {
		entries, err := readDiscoveryLog(nvme.DiscoveryHeaderBytes, func(into []byte) error {
			copy(into, c.log())
			return nil
		})
		if (err != nil) != c.fails || len(entries) != 0 {
			t.Errorf("%s: %d entries, error %v", name, len(entries), err)
		}
	}
}

func FuzzDiscoveryLog(f *testing.F) {
	f.Add(discoveryLog(1, 1)[:24], discoveryLog(1, 1)[:24])
	f.Add(discoveryLog(1, 0)[:24], discoveryLog(2, 1))
	f.Fuzz(func(t *testing.T, header, whole []byte) {
		reads := 0
		entries, err := readDiscoveryLog(nvme.DiscoveryHeaderBytes, func(into []byte) error {
			if reads++; reads > 3*discoveryAttempts || len(into) > 5<<20 {
				t.Fatalf("read %d is for %d bytes", reads, len(into))
			}
			if len(into) == nvme.DiscoveryHeaderBytes {
				copy(into, header)
			} else {
				copy(into, whole)
			}
			return nil
		})
		if errors.Is(err, errLogChanged) && len(entries) > 0 {
			t.Error("entries of a log that changed")
		}
	})
}

func TestNamespaceDescriptors(t *testing.T) {
	id := randomBytes(1, 16)
	unknown, uuid := []byte{4, 1, 0, 0, 0}, append([]byte{nvme.DescriptorUUID, 16, 0, 0}, id...)
	ids, err := parseDescriptors(append(unknown, uuid...))
	if err != nil || ids != (NamespaceIDs{UUID: [16]byte(id)}) {
		t.Errorf("got %v, %v", ids, err)
	}
	for _, bad := range [][]byte{uuid[:19], {nvme.DescriptorUUID, 1, 0, 0, 0}} {
		if _, err := parseDescriptors(bad); err == nil {
			t.Errorf("accepted %v", bad)
		}
	}
}

func FuzzNamespaceDescriptors(f *testing.F) {
	f.Add(append([]byte{nvme.DescriptorEUI64, 8, 0, 0}, randomBytes(1, 12)...))
	f.Fuzz(func(t *testing.T, data []byte) {
		if ids, _ := parseDescriptors(data); ids.UUID != [16]byte{} && !bytes.Contains(data, ids.UUID[:]) {
			t.Errorf("invented %v", ids.UUID)
		}
	})
}
