package luks

import (
	"context"
	"fmt"

	"github.com/google/uuid"
)

// dataOffset is where Format puts the data, as cryptsetup does.
const dataOffset = 16 << 20

// Keys are a volume's keys. Each is the data key and then the tweak key.
type Keys struct {
	Key []byte
	// Next is the key that a re-encryption goes to, and is nil without one.
	Next []byte
}

// Format hides the keys from every verb.
func (Keys) Format(f fmt.State, _ rune) { fmt.Fprint(f, "[redacted]") }

// NewKey returns a random key for AES-256-XTS.
func NewKey() []byte { return randomBytes(keyBytes) }

// Format writes a header with a random key. It refuses a volume that has any trace of one.
func Format(ctx context.Context, storage Storage, passphrase []byte, sectorBytes int, cost Cost) (*Header, Keys, error) {
	return format(ctx, storage, passphrase, sectorBytes, cost, nil)
}

// FormatCompressed is Format for a volume whose blocks are to be compressed.
func FormatCompressed(ctx context.Context, storage Storage, passphrase []byte, sectorBytes int, cost Cost) (*Header, Keys, error) {
	return format(ctx, storage, passphrase, sectorBytes, cost, []string{compressRequirement})
}

func format(ctx context.Context, storage Storage, passphrase []byte, sectorBytes int, cost Cost, required []string) (*Header, Keys, error) {
	marked, err := eachCopy(ctx, storage, func(*headerCopy) {})
	switch {
	case err != nil:
		return nil, Keys{}, err
	case marked:
		return nil, Keys{}, ErrHasHeader
	case !isSectorSize(sectorBytes):
		return nil, Keys{}, fmt.Errorf("%w: a sector cannot have %d bytes", ErrRefused, sectorBytes)
	case storage.Size() < dataOffset+alignment:
		return nil, Keys{}, fmt.Errorf("%w: the volume must be larger than the header's 16 MiB", ErrRefused)
	}
	key := NewKey()
	d, err := newDigest(ctx, key)
	if err != nil {
		return nil, Keys{}, err
	}
	d.Segments = []string{"0"}
	h := &Header{storage: storage, binary: binaryHeader{Version: 2, CopyBytes: minCopyBytes}}
	copy(h.binary.ChecksumName[:], sha256Name)
	copy(h.binary.UUID[:], uuid.NewString())
	h.meta = metadata{
		Keyslots: map[string]keyslot{}, Tokens: map[string]token{}, Digests: map[string]digest{"0": d},
		Segments: map[string]segment{"0": Layout{DataOffset: dataOffset, SectorBytes: sectorBytes}.segmentAt(0, dynamicSize)},
		Config:   config{JSONBytes: minCopyBytes - alignment, KeyslotsBytes: dataOffset - 2*minCopyBytes},
	}
	h.meta.Config.Requirements.Mandatory = required
	if err := h.addSlot(ctx, "0", key, passphrase, cost.kdf()); err != nil {
		return nil, Keys{}, err
	}
	return h, Keys{Key: key}, h.commit(ctx)
}

// Unlock returns the keys that a passphrase opens. In a re-encryption it must open both,
// until the old key has no data left. From then on Key is the new one, and Next is too.
func (h *Header) Unlock(ctx context.Context, passphrase []byte) (keys Keys, err error) {
	if h.rekey == nil {
		keys.Key, _, err = h.open(ctx, h.keyDigest(), passphrase, false)
		return keys, err
	}
	if keys.Next, _, err = h.open(ctx, h.rekey.newDigest, passphrase, false); err != nil {
		return Keys{}, err
	}
	if h.rekey.Done == All {
		return Keys{Key: keys.Next, Next: keys.Next}, nil
	}
	if keys.Key, _, err = h.open(ctx, h.rekey.oldDigest, passphrase, false); err != nil {
		return Keys{}, err
	}
	return keys, h.CheckRekey(ctx, keys)
}

// keyDigest names the digest of the first segment's key.
func (h *Header) keyDigest() string { return h.digestsOf("0")[0] }

// HasKey reports whether all of the data is under key, with no re-encryption under way.
func (h *Header) HasKey(ctx context.Context, key []byte) (bool, error) {
	if h.rekey != nil {
		return false, nil
	}
	return h.meta.Digests[h.keyDigest()].matches(ctx, key)
}

var errRekeying = fmt.Errorf("%w: a re-encryption is under way", ErrRefused)

// AddPassphrase stores the volume's key under one more passphrase. It does nothing if that opens it already.
func (h *Header) AddPassphrase(ctx context.Context, present, added []byte, cost Cost) error {
	if h.rekey != nil {
		return errRekeying
	}
	key, _, err := h.open(ctx, h.keyDigest(), present, false)
	if err != nil {
		return err
	}
	defer clear(key)
	if again, _, err := h.open(ctx, h.keyDigest(), added, false); err == nil {
		clear(again)
		return nil
	}
	if err := h.addSlot(ctx, h.keyDigest(), key, added, cost.kdf()); err != nil {
		return err
	}
	return h.commit(ctx)
}

// RemovePassphrase wipes every keyslot that a passphrase opens, unless no other would be left.
func (h *Header) RemovePassphrase(ctx context.Context, passphrase []byte) error {
	if h.rekey != nil {
		return errRekeying
	}
	key, opened, err := h.open(ctx, h.keyDigest(), passphrase, true)
	if err != nil {
		return err
	}
	clear(key)
	if len(opened) == len(h.meta.Digests[h.keyDigest()].Keyslots) {
		return fmt.Errorf("%w: this is the last passphrase", ErrRefused)
	}
	// The commit comes first. A wiped keyslot that a crash left listed would count as another passphrase.
	areas := h.forgetSlots(opened)
	if err := h.commit(ctx); err != nil {
		return err
	}
	return h.wipe(ctx, areas)
}
