package luks

import (
	"cmp"
	"encoding/json"
	"maps"
	"slices"
	"strconv"
)

const (
	cipherName       = "aes-xts-plain64"
	dynamicSize      = "dynamic"
	tweakBytes       = 512
	maxObjects       = 32 // of each kind
	maxKeyslotsBytes = 128 << 20

	// compressRequirement is unknown to cryptsetup, which therefore refuses to open or re-encrypt the data.
	compressRequirement = "npid-compress-v1"
)

// metadata is the JSON of a header. Objects are named by small numbers.
type metadata struct {
	Keyslots map[string]keyslot `json:"keyslots"`
	Tokens   map[string]token   `json:"tokens"`
	Segments map[string]segment `json:"segments"`
	Digests  map[string]digest  `json:"digests"`
	Config   config             `json:"config"`
}

// token is another program's, and is kept as it is.
type token map[string]json.RawMessage

type config struct {
	JSONBytes     uint64   `json:"json_size,string"`
	KeyslotsBytes uint64   `json:"keyslots_size,string"`
	Flags         []string `json:"flags,omitempty"`
	Requirements  struct {
		Mandatory []string `json:"mandatory,omitempty"`
	} `json:"requirements,omitzero"`
}

type segment struct {
	Type        string          `json:"type"`
	Offset      uint64          `json:"offset,string"`
	Size        string          `json:"size"`
	Tweak       uint64          `json:"iv_tweak,string"`
	Encryption  string          `json:"encryption"`
	SectorBytes int             `json:"sector_size"`
	Integrity   json.RawMessage `json:"integrity,omitempty"`
	Flags       []string        `json:"flags,omitempty"`
}

// segmentAt describes the data from start on.
func (l Layout) segmentAt(start uint64, size string, flags ...string) segment {
	return segment{
		Type: "crypt", Offset: l.DataOffset + start, Size: size, Tweak: l.FirstTweak + start/tweakBytes,
		Encryption: cipherName, SectorBytes: l.SectorBytes, Flags: flags,
	}
}

func (s segment) equal(other segment) bool {
	return s.Type == other.Type && s.Offset == other.Offset && s.Size == other.Size && s.Tweak == other.Tweak &&
		s.Encryption == other.Encryption && s.SectorBytes == other.SectorBytes && s.Integrity == nil && slices.Equal(s.Flags, other.Flags)
}

func names[T any](objects map[string]T) []string { return slices.Sorted(maps.Keys(objects)) }

// freeName returns the lowest number that no object has.
func freeName[T any](objects map[string]T) string {
	for number := 0; ; number++ {
		if _, taken := objects[strconv.Itoa(number)]; !taken {
			return strconv.Itoa(number)
		}
	}
}

func checkNames[T any](kind string, objects map[string]T) error {
	for name := range objects {
		if number, err := strconv.Atoi(name); err != nil || number < 0 || number >= maxObjects || strconv.Itoa(number) != name {
			return unsupported("a %s is named %.20q, and not by a number below %d", kind, name, maxObjects)
		}
	}
	return nil
}

// check refuses what is not understood, and works out the layout and the state of a re-encryption.
func (h *Header) check() error {
	m := &h.meta
	first := m.Segments["0"]
	compressed := slices.Equal(m.Config.Requirements.Mandatory, []string{compressRequirement})
	h.layout, h.rekey = Layout{first.Offset, first.SectorBytes, first.Tweak, compressed}, nil
	switch {
	case m.Config.JSONBytes != h.binary.CopyBytes-alignment || m.Config.KeyslotsBytes > maxKeyslotsBytes || m.Tokens == nil:
		return unsupported("its sizes are wrong, or a part is missing")
	case first.Type != "crypt" || first.Encryption != cipherName || first.Integrity != nil:
		return unsupported("the data is of type %.20q with the cipher %.40q; only %s without integrity is", first.Type, first.Encryption, cipherName)
	case !isSectorSize(first.SectorBytes):
		return unsupported("sectors have %d bytes", first.SectorBytes)
	case first.Offset < h.keyslotsEnd() || first.Offset%alignment != 0 || first.Offset > h.storage.Size() || h.storage.Size()-first.Offset < alignment:
		return unsupported("the data starts at byte %d, which is not a multiple of %d between the header and the volume's end", first.Offset, alignment)
	case first.Tweak >= 1<<62:
		return unsupported("the first tweak is too large")
	}
	if err := cmp.Or(checkNames("keyslot", m.Keyslots), checkNames("token", m.Tokens), checkNames("segment", m.Segments),
		checkNames("digest", m.Digests), h.checkKeyslots(), h.checkDigests()); err != nil {
		return err
	}
	switch required := m.Config.Requirements.Mandatory; {
	case slices.Equal(required, []string{rekeyRequirement}):
		return h.checkRekey()
	case len(required) > 0 && !compressed:
		return unsupported("it requires %.60q", required[len(required)-1])
	case len(m.Segments) != 1 || !first.equal(h.layout.segmentAt(0, dynamicSize)) || len(h.digestsOf("0")) != 1 || len(h.rekeySlots()) > 0:
		return unsupported("the data is not one segment of dynamic size with one key")
	}
	return nil
}

func isSectorSize(size int) bool {
	return size >= tweakBytes && size <= alignment && size&(size-1) == 0
}

func (h *Header) keyslotsEnd() uint64 { return 2*h.binary.CopyBytes + h.meta.Config.KeyslotsBytes }

// areas lists those of the keyslots by offset.
func (h *Header) areas() (all []area) {
	for _, slot := range h.meta.Keyslots {
		all = append(all, slot.Area)
	}
	slices.SortFunc(all, func(a, b area) int { return cmp.Compare(a.Offset, b.Offset) })
	return all
}

func (h *Header) checkKeyslots() error {
	free, end := 2*h.binary.CopyBytes, h.keyslotsEnd()
	for _, a := range h.areas() {
		if a.Offset < free || a.Offset > end || a.Size > end-a.Offset || a.Size == 0 || (a.Offset|a.Size)%alignment != 0 {
			return unsupported("the keyslot area at byte %d overlaps something, or is not aligned", a.Offset)
		}
		free = a.Offset + a.Size
	}
	for _, name := range names(h.meta.Keyslots) {
		if slot := h.meta.Keyslots[name]; slot.Type != rekeySlotType {
			if err := slot.check(); err != nil {
				return unsupported("keyslot %.20s: %v", name, err)
			}
		}
	}
	return nil
}

func (h *Header) checkDigests() error {
	bound := map[string]bool{}
	for _, d := range h.meta.Digests {
		if d.Type != pbkdf2Name || hashes[d.Hash] == nil || d.Iterations < 1 || d.Iterations > maxIterations ||
			len(d.Digest) < 20 || len(d.Digest) > 64 || d.Keyslots == nil || d.Segments == nil {
			return unsupported("a digest is not PBKDF2 with a known hash and at most %d iterations", maxIterations)
		}
		for _, name := range d.Keyslots {
			if _, exists := h.meta.Keyslots[name]; !exists || bound[name] {
				return unsupported("keyslot %.20q is missing, or has two digests", name)
			}
			bound[name] = true
		}
	}
	return nil
}

// digestsOf names the digests of the keys that a segment is under.
func (h *Header) digestsOf(segment string) []string {
	return slices.DeleteFunc(names(h.meta.Digests), func(name string) bool { return !slices.Contains(h.meta.Digests[name].Segments, segment) })
}
