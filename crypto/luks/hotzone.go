package luks

import (
	"bytes"
	"context"
	"slices"
)

func (h *Header) checksumArea() area { return h.meta.Keyslots[h.rekey.slot].Area }

// MaxHotBytes is the largest zone whose checksums the re-encryption has room for. It is a multiple of 4096.
func (h *Header) MaxHotBytes() uint64 {
	a := h.checksumArea()
	return a.Size / uint64(hashes[a.Hash]().Size()) * uint64(a.SectorBytes) &^ (alignment - 1)
}

// Checksummer returns what gives Protect the checksums of a zone, or of its parts in turn. Any goroutine may call that.
func (h *Header) Checksummer() func(old []byte) []byte {
	a := h.checksumArea()
	return func(old []byte) []byte {
		hash := hashes[a.Hash]()
		sums := make([]byte, 0, len(old)/a.SectorBytes*hash.Size())
		for sector := range slices.Chunk(old, a.SectorBytes) {
			hash.Reset()
			hash.Write(sector)
			sums = hash.Sum(sums)
		}
		return sums
	}
}

// Protect makes a zone hot, so that it may be overwritten. sums are of what it holds now.
//
// All before it must be durably under the new key. If some of that is still hot, it needs its checksums no more,
// since a sector that matches none counts as new.
func (h *Header) Protect(ctx context.Context, next Progress, sums []byte) error {
	if next.Done < h.rekey.Done+h.rekey.Hot || next.Hot > h.MaxHotBytes() {
		return unsupported("the zone is converted already, or is too large")
	}
	if err := h.storage.Write(ctx, h.checksumArea().Offset, append(sums, make([]byte, -len(sums)&(alignment-1))...)); err != nil {
		return err
	}
	h.setSegments(h.rekey.oldDigest, h.rekey.newDigest, next)
	return h.commit(ctx)
}

// Restore turns a part of the hot zone back into what it held under the old key, in memory. found is what is there
// now, from start in the zone on, which is a multiple of 4096. reverted is the same, converted as if all of it were new.
func (h *Header) Restore(ctx context.Context, start uint64, found, reverted []byte) error {
	a := h.checksumArea()
	hash := hashes[a.Hash]()
	first, count := int(start)/a.SectorBytes*hash.Size(), (len(found)+a.SectorBytes-1)/a.SectorBytes
	skipped := first % alignment
	sums := make([]byte, (skipped+count*hash.Size()+alignment-1)&^(alignment-1))
	if err := h.storage.Read(ctx, a.Offset+uint64(first-skipped), sums); err != nil {
		return err
	}
	for index := range count {
		from, to := index*a.SectorBytes, min((index+1)*a.SectorBytes, len(found))
		restoreSector(found[from:to], reverted[from:to], func(sector []byte) bool {
			hash.Reset()
			hash.Write(sector)
			return bytes.HasPrefix(sums[skipped+index*hash.Size():], hash.Sum(nil))
		})
	}
	return nil
}

// restoreSector also mends a sector that was torn between blocks of 512 bytes, by trying each mixture.
// As in cryptsetup, a sector that matches no checksum counts as new.
func restoreSector(found, reverted []byte, isOld func([]byte) bool) {
	if isOld(found) {
		return
	}
	blocks, trial := len(found)/tweakBytes, make([]byte, len(found))
	for mixture := 1<<blocks - 1; mixture > 0; mixture-- {
		copy(trial, found)
		for block := range blocks {
			if mixture>>block&1 == 1 {
				copy(trial[block*tweakBytes:], reverted[block*tweakBytes:][:tweakBytes])
			}
		}
		if isOld(trial) {
			reverted = trial
			break
		}
	}
	copy(found, reverted)
}
