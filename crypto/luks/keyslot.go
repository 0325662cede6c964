package luks

import (
	"context"
	"crypto/subtle"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/npid-project/npid/accel/xts"
)

const (
	stripes  = 4000
	keyBytes = 64 // of the keys that are made here
)

// keyslot holds a volume key under a passphrase or, with the type "reencrypt", the state of a re-encryption.
type keyslot struct {
	Type      string   `json:"type"`
	KeyBytes  int      `json:"key_size"`
	Area      area     `json:"area"`
	Splitter  splitter `json:"af,omitzero"`
	KDF       kdf      `json:"kdf,omitzero"`
	Priority  *int     `json:"priority,omitempty"`
	Mode      string   `json:"mode,omitempty"`
	Direction string   `json:"direction,omitempty"`
}

type area struct {
	Type        string `json:"type"`
	Offset      uint64 `json:"offset,string"`
	Size        uint64 `json:"size,string"`
	Encryption  string `json:"encryption,omitempty"`
	KeyBytes    int    `json:"key_size,omitempty"`
	Hash        string `json:"hash,omitempty"`
	SectorBytes int    `json:"sector_size,omitempty"`
}

// splitter spreads a key over many stripes, so that wiping any of them destroys it.
type splitter struct {
	Type    string `json:"type"`
	Stripes int    `json:"stripes"`
	Hash    string `json:"hash"`
}

func isKeySize(size int) bool { return size == 32 || size == 64 }

func stripedBytes(keyBytes int) uint64 {
	return uint64(keyBytes*stripes+alignment-1) &^ (alignment - 1)
}

func (s keyslot) check() error {
	switch {
	case s.Type != "luks2" || s.Area.Type != "raw" || s.Area.Encryption != cipherName:
		return fmt.Errorf("it is not of type luks2 with the cipher %s", cipherName)
	case !isKeySize(s.KeyBytes) || !isKeySize(s.Area.KeyBytes):
		return errors.New("a key has neither 256 nor 512 bits")
	case s.Splitter.Type != "luks1" || s.Splitter.Stripes != stripes || hashes[s.Splitter.Hash] == nil || s.Area.Size < stripedBytes(s.KeyBytes):
		return errors.New("its stripes are not the usual ones")
	}
	return s.KDF.check()
}

// mask folds all stripes but the last into what the last is XORed with.
func (s keyslot) mask(striped []byte) []byte {
	mask, hash, scratch := make([]byte, s.KeyBytes), hashes[s.Splitter.Hash](), make([]byte, 0, 64)
	for stripe := range slices.Chunk(striped[:(stripes-1)*s.KeyBytes], s.KeyBytes) {
		subtle.XORBytes(mask, mask, stripe)
		for at := 0; at < len(mask); at += hash.Size() {
			part := mask[at:min(at+hash.Size(), len(mask))]
			hash.Reset()
			hash.Write(binary.BigEndian.AppendUint32(scratch, uint32(at/hash.Size())))
			hash.Write(part)
			copy(part, hash.Sum(scratch))
		}
	}
	return mask
}

func (s keyslot) cipher(ctx context.Context, passphrase []byte) (*xts.Key, error) {
	key, err := s.KDF.derive(ctx, passphrase, s.Area.KeyBytes)
	if err != nil {
		return nil, err
	}
	defer clear(key)
	return xts.NewKey(key[:len(key)/2], key[len(key)/2:])
}

// openSlot returns nil if the passphrase is not the keyslot's.
func (h *Header) openSlot(ctx context.Context, name string, d digest, passphrase []byte) ([]byte, error) {
	slot := h.meta.Keyslots[name]
	striped := make([]byte, stripedBytes(slot.KeyBytes))
	defer clear(striped)
	if err := h.storage.Read(ctx, slot.Area.Offset, striped); err != nil {
		return nil, err
	}
	cipher, err := slot.cipher(ctx, passphrase)
	if err != nil {
		return nil, err
	}
	cipher.Decrypt(striped, striped, tweakBytes, xts.Tweak{}, xts.Tweak{Low: 1})
	key := slot.mask(striped)
	subtle.XORBytes(key, key, striped[(stripes-1)*len(key):])
	if right, err := d.matches(ctx, key); !right {
		return nil, err
	}
	return key, nil
}

// open tries a digest's keyslots, and returns the key with the first that opened, or with all that do.
func (h *Header) open(ctx context.Context, digestName string, passphrase []byte, all bool) (key []byte, opened []string, err error) {
	d, failure := h.meta.Digests[digestName], ErrPassphrase
	for _, name := range d.Keyslots {
		found, err := h.openSlot(ctx, name, d, passphrase)
		switch {
		case errors.Is(err, ErrUnsupported) && !all: // Another keyslot may need less memory.
			failure = err
		case err != nil:
			return nil, nil, err
		case found != nil && !all:
			return found, []string{name}, nil
		case found != nil:
			key, opened = found, append(opened, name)
		}
	}
	if key == nil {
		return nil, nil, failure
	}
	return key, opened, nil
}

// firstGap returns the first free part of the keyslots area that has at least size bytes.
func (h *Header) firstGap(size uint64) (gap area, err error) {
	gap.Offset = 2 * h.binary.CopyBytes
	for _, a := range append(h.areas(), area{Offset: h.keyslotsEnd() &^ (alignment - 1)}) {
		if gap.Size = a.Offset - gap.Offset; gap.Size >= size && len(h.meta.Keyslots) < maxObjects {
			return gap, nil
		}
		gap.Offset = a.Offset + a.Size
	}
	return gap, fmt.Errorf("%w: it has no room for another keyslot", ErrRefused)
}

// addSlot writes a keyslot's area, and leaves the commit to its caller.
func (h *Header) addSlot(ctx context.Context, digestName string, key, passphrase []byte, derivation kdf) error {
	if len(passphrase) == 0 {
		return fmt.Errorf("%w: the passphrase is empty", ErrRefused)
	}
	size := stripedBytes(len(key))
	gap, err := h.firstGap(size)
	if err != nil {
		return err
	}
	derivation.Salt = randomBytes(32)
	slot := keyslot{
		Type: "luks2", KeyBytes: len(key), KDF: derivation, Splitter: splitter{"luks1", stripes, sha256Name},
		Area: area{Type: "raw", Offset: gap.Offset, Size: size, Encryption: cipherName, KeyBytes: keyBytes},
	}
	cipher, err := slot.cipher(ctx, passphrase)
	if err != nil {
		return err
	}
	striped := randomBytes(int(size))
	subtle.XORBytes(striped[(stripes-1)*len(key):], slot.mask(striped), key)
	cipher.Encrypt(striped, striped, tweakBytes, xts.Tweak{}, xts.Tweak{Low: 1})
	name, d := freeName(h.meta.Keyslots), h.meta.Digests[digestName]
	d.Keyslots = append(d.Keyslots, name)
	h.meta.Keyslots[name], h.meta.Digests[digestName] = slot, d
	return h.storage.Write(ctx, gap.Offset, striped)
}

// wipe overwrites the stripes of keyslots.
func (h *Header) wipe(ctx context.Context, areas []area) error {
	for _, a := range areas {
		if err := h.storage.Write(ctx, a.Offset, randomBytes(int(min(a.Size, stripedBytes(keyBytes))))); err != nil {
			return fmt.Errorf("wipe a keyslot: %w", err)
		}
	}
	return nil
}

// forgetSlots returns the keyslots' areas, and leaves the wipe and the commit to its caller.
func (h *Header) forgetSlots(slots []string) (areas []area) {
	dropped := func(name string) bool { return slices.Contains(slots, name) }
	for _, name := range slots {
		areas = append(areas, h.meta.Keyslots[name].Area)
		delete(h.meta.Keyslots, name)
	}
	for name, d := range h.meta.Digests {
		d.Keyslots = slices.DeleteFunc(slices.Clone(d.Keyslots), dropped)
		h.meta.Digests[name] = d
	}
	for _, token := range h.meta.Tokens {
		var assigned []string
		if json.Unmarshal(token["keyslots"], &assigned) == nil {
			token["keyslots"], _ = json.Marshal(slices.DeleteFunc(assigned, dropped)) // Strings always marshal.
		}
	}
	return areas
}
