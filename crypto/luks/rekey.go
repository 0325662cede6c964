package luks

import (
	"context"
	"encoding/binary"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
)

const (
	rekeyRequirement = "online-reencrypt-v2"
	rekeySlotType    = "reencrypt"
	hotFlag          = "in-reencryption"
)

// All is a Progress's Done when every sector is under the new key, however the volume grows.
const All = math.MaxUint64

// Progress is how far a re-encryption has come, in bytes of the data. The first Done are under the new key. Each
// sector of the next Hot may be under either key, and the rest is under the old one.
type Progress struct{ Done, Hot uint64 }

type rekeyState struct {
	Progress
	slot                 string
	oldDigest, newDigest string
}

// Rekeying reports whether a re-encryption is under way, and how far it has come.
func (h *Header) Rekeying() (Progress, bool) {
	if h.rekey == nil {
		return Progress{}, false
	}
	return h.rekey.Progress, true
}

func (h *Header) rekeySlots() []string {
	return slices.DeleteFunc(names(h.meta.Keyslots), func(name string) bool { return h.meta.Keyslots[name].Type != rekeySlotType })
}

// segmentsFor returns the segments that stand for p, and which of them are under each key.
// rest says that data follows the hot zone.
func (l Layout) segmentsFor(p Progress, rest bool) (segments map[string]segment, underOld, underNew []string) {
	segments = map[string]segment{}
	add := func(s segment, under ...*[]string) {
		name := freeName(segments)
		segments[name] = s
		for _, list := range under {
			*list = append(*list, name)
		}
	}
	if p.Done == All {
		add(l.segmentAt(0, dynamicSize), &underNew)
	} else {
		if p.Done > 0 {
			add(l.segmentAt(0, strconv.FormatUint(p.Done, 10)), &underNew)
		}
		if p.Hot > 0 {
			add(l.segmentAt(p.Done, strconv.FormatUint(p.Hot, 10), hotFlag), &underOld, &underNew)
		}
		if rest {
			add(l.segmentAt(p.Done+p.Hot, dynamicSize), &underOld)
		}
	}
	add(l.segmentAt(0, dynamicSize, "backup-previous"), &underOld)
	add(l.segmentAt(0, dynamicSize, "backup-final"), &underNew)
	return segments, underOld, underNew
}

// checkRekey accepts only the segments that segmentsFor would write.
func (h *Header) checkRekey() error {
	m, slots := &h.meta, h.rekeySlots()
	count := len(m.Segments)
	previous, final := h.digestsOf(strconv.Itoa(count-2)), h.digestsOf(strconv.Itoa(count-1))
	if len(slots) != 1 || len(previous) != 1 || len(final) != 1 || previous[0] == final[0] {
		return unsupported("its re-encryption is not from one key to another")
	}
	slot := m.Keyslots[slots[0]]
	if a := slot.Area; slot.Mode != "reencrypt" || slot.Direction != "forward" || a.Type != "checksum" || hashes[a.Hash] == nil ||
		!isSectorSize(a.SectorBytes) || a.SectorBytes < h.layout.SectorBytes {
		return unsupported("its re-encryption is not a forward one with checksums; let cryptsetup finish it")
	}
	state := &rekeyState{slot: slots[0], oldDigest: previous[0], newDigest: final[0]}
	rest := false
	for index := range count - 2 {
		name := strconv.Itoa(index)
		s := m.Segments[name]
		size, _ := strconv.ParseUint(s.Size, 10, 62) // The comparison below refuses what is no number.
		switch {
		case len(s.Flags) > 0:
			state.Hot = size
		case !slices.Contains(m.Digests[state.newDigest].Segments, name):
			rest = true
		case s.Size == dynamicSize:
			state.Done = All
		default:
			state.Done = size
		}
	}
	segments, underOld, underNew := h.layout.segmentsFor(state.Progress, rest)
	lists := func(digest string, want []string) bool {
		return slices.Equal(slices.Sorted(slices.Values(m.Digests[digest].Segments)), want)
	}
	if !maps.EqualFunc(m.Segments, segments, segment.equal) || !lists(state.oldDigest, underOld) || !lists(state.newDigest, underNew) {
		return unsupported("its re-encryption changes more than the key; let cryptsetup finish it")
	}
	h.rekey = state
	for _, name := range slices.Concat(m.Digests[state.oldDigest].Keyslots, m.Digests[state.newDigest].Keyslots) {
		if name == state.slot {
			return unsupported("its re-encryption keyslot is listed as holding a key")
		}
	}
	if p := state.Progress; p.Done != All &&
		(p.Done+p.Hot > h.storage.Size()-h.layout.DataOffset || (p.Done|p.Hot)%uint64(h.layout.SectorBytes) != 0 || p.Hot > h.MaxHotBytes()) {
		return unsupported("its re-encryption is past the volume's end, or has too large a hot zone")
	}
	return nil
}

// authenticated is what the digest of a re-encryption's keyslot covers, so that nobody without the keys can forge one.
func (h *Header) authenticated(slot keyslot, keys Keys) []byte {
	order, a := binary.BigEndian, slot.Area
	text := slices.Concat([]byte("v2"), keys.Key, keys.Next, []byte(slot.Mode+slot.Direction+a.Type))
	text = order.AppendUint64(order.AppendUint64(text, a.Offset), a.Size)
	text = order.AppendUint32(append(text, a.Hash...), uint32(a.SectorBytes))
	s := h.layout.segmentAt(0, dynamicSize)
	for range 2 { // The two backup segments are alike.
		text = append(order.AppendUint64(append(text, s.Type...), s.Offset), s.Size...)
		text = order.AppendUint32(append(order.AppendUint64(text, s.Tweak), s.Encryption...), uint32(s.SectorBytes))
	}
	return text
}

// rekeyDigest names the digest of the re-encryption's keyslot, or is empty.
func (h *Header) rekeyDigest() string {
	for name, d := range h.meta.Digests {
		if slices.Contains(d.Keyslots, h.rekey.slot) {
			return name
		}
	}
	return ""
}

// CheckRekey makes sure that a re-encryption is under way between these keys, and was begun by someone who had both.
func (h *Header) CheckRekey(ctx context.Context, keys Keys) error {
	if h.rekey == nil || h.rekeyDigest() == "" {
		return unsupported("it has no authenticated re-encryption")
	}
	proofs := map[string][]byte{h.rekey.newDigest: keys.Next}
	if h.rekey.Done != All || !slices.Equal(keys.Key, keys.Next) {
		proofs[h.rekey.oldDigest], proofs[h.rekeyDigest()] = keys.Key, h.authenticated(h.meta.Keyslots[h.rekey.slot], keys)
		defer clear(proofs[h.rekeyDigest()])
	}
	for name, secret := range proofs {
		if right, err := h.meta.Digests[name].matches(ctx, secret); err != nil {
			return err
		} else if !right {
			return unsupported("its re-encryption is between other keys, or was tampered with")
		}
	}
	return nil
}

// PrepareRekey writes keyslots for keys.Next under each passphrase, in free space. Nothing has changed until begin is
// called. Unless dropOthers is set, the passphrases must open every keyslot. blockBytes is the volume's block size.
func (h *Header) PrepareRekey(ctx context.Context, keys Keys, passphrases [][]byte, dropOthers bool, blockBytes int) (begin func(context.Context) error, err error) {
	if h.rekey != nil {
		return nil, errRekeying
	}
	if h.layout.Compressed {
		return nil, fmt.Errorf("%w: a compressed volume cannot be rekeyed in place; move it to a newly formatted one", ErrRefused)
	}
	m, oldDigest, newName := &h.meta, h.keyDigest(), freeName(h.meta.Digests)
	if m.Digests[newName], err = newDigest(ctx, keys.Next); err != nil {
		return nil, err
	}
	carried := map[string]bool{}
	for _, passphrase := range passphrases {
		key, opened, err := h.open(ctx, oldDigest, passphrase, true)
		if err != nil {
			return nil, err
		}
		defer clear(key)
		if !slices.Equal(key, keys.Key) {
			return nil, unsupported("it holds another key than the one in use")
		}
		if !carried[opened[0]] {
			if err := h.addSlot(ctx, newName, keys.Next, passphrase, m.Keyslots[opened[0]].KDF); err != nil {
				return nil, err
			}
		}
		for _, name := range opened {
			carried[name] = true
		}
	}
	if lost := len(m.Digests[oldDigest].Keyslots) - len(carried); len(carried) == 0 || lost > 0 && !dropOthers {
		return nil, fmt.Errorf("%w: the passphrases of %d keyslots were not given; give them too, or ask to drop them", ErrRefused, lost)
	}
	if err := h.addRekeySlot(ctx, keys, max(blockBytes, h.layout.SectorBytes)); err != nil {
		return nil, err
	}
	m.Config.Requirements.Mandatory = []string{rekeyRequirement}
	h.setSegments(oldDigest, newName, Progress{})
	const hotSegmentsBytes = 512 // what the JSON gains in a step
	if _, err := h.encode(hotSegmentsBytes); err != nil {
		return nil, err
	}
	return h.commit, h.check()
}

func (h *Header) addRekeySlot(ctx context.Context, keys Keys, checksummedBytes int) error {
	const minChecksumBytes = 256 << 10
	a, err := h.firstGap(minChecksumBytes)
	if err != nil {
		return err
	}
	a.Type, a.Hash, a.SectorBytes = "checksum", sha256Name, checksummedBytes
	slot := keyslot{Type: rekeySlotType, KeyBytes: 1, Area: a, Priority: new(0), Mode: "reencrypt", Direction: "forward"}
	text := h.authenticated(slot, keys)
	defer clear(text)
	d, err := newDigest(ctx, text)
	d.Keyslots = []string{freeName(h.meta.Keyslots)}
	h.meta.Keyslots[d.Keyslots[0]], h.meta.Digests[freeName(h.meta.Digests)] = slot, d
	return err
}

func (h *Header) setSegments(oldDigest, newDigest string, p Progress) {
	m := &h.meta
	previous, final := m.Digests[oldDigest], m.Digests[newDigest]
	rest := p.Hot == 0 || p.Done+p.Hot+uint64(h.layout.SectorBytes) <= h.storage.Size()-h.layout.DataOffset
	m.Segments, previous.Segments, final.Segments = h.layout.segmentsFor(p, rest)
	m.Digests[oldDigest], m.Digests[newDigest] = previous, final
}

// Advance records that the first done bytes, or All, are under the new key, and that no zone is hot.
func (h *Header) Advance(ctx context.Context, done uint64) error {
	h.setSegments(h.rekey.oldDigest, h.rekey.newDigest, Progress{Done: done})
	return h.commit(ctx)
}

// FinishRekey destroys the old key's keyslots, once All is done.
func (h *Header) FinishRekey(ctx context.Context) error {
	m, state := &h.meta, h.rekey
	if state == nil || state.Done != All {
		return fmt.Errorf("%w: its re-encryption is not at its end", ErrRefused)
	}
	proof, final := h.rekeyDigest(), m.Digests[state.newDigest]
	// The wipe comes first, so that a crash cannot leave it undone.
	if err := h.wipe(ctx, h.forgetSlots(append([]string{state.slot}, m.Digests[state.oldDigest].Keyslots...))); err != nil {
		return err
	}
	delete(m.Digests, proof)
	delete(m.Digests, state.oldDigest)
	final.Segments = []string{"0"}
	m.Digests[state.newDigest], m.Segments = final, map[string]segment{"0": h.layout.segmentAt(0, dynamicSize)}
	m.Config.Requirements.Mandatory = nil
	return h.commit(ctx)
}
