package main

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"math/rand/v2"

	"github.com/npid-project/npid/accel/xts"
	"github.com/npid-project/npid/internal/compressed"
	"github.com/npid-project/npid/tcp/pdu"
	"github.com/npid-project/npid/test/internal/rig"
)

const (
	blockBytes = 4096
	// volumeBytes is small so that the target never waits for main memory.
	volumeBytes  = 4 << 20
	volumeBlocks = volumeBytes / blockBytes
	// A block's plaintext is a stamp and then filler. The stamp is its LBA and whether the run has written it.
	stampBytes = 8
	writtenBit = 1 << 63
)

var (
	filler = func() []byte {
		noise := make([]byte, blockBytes)
		_, _ = rand.NewChaCha8([32]byte{}).Read(noise) // It cannot fail.
		return noise
	}()
	volumeKey = func() *xts.Key {
		first, _ := hex.DecodeString(rig.Key)
		second, _ := hex.DecodeString(rig.Key2)
		key, err := xts.NewKey(first, second)
		if err != nil {
			panic(err)
		}
		return key
	}()
)

// layout is how a block is enciphered.
type layout struct {
	step        xts.Tweak // what each sector adds to the tweak
	sectorShift int       // A block has 1<<sectorShift sectors, which are the namespace's logical blocks.
	compress    bool
	content     content
}

var (
	plain64      = layout{step: xts.Tweak{Low: 1}}
	spdkSoftware = layout{step: xts.Tweak{High: 1}}
)

func (l layout) tweaks(lba uint64) (first, step xts.Tweak) {
	return xts.Tweak{}.Advance(l.step, lba<<l.sectorShift), l.step
}

// stamp marks blocks that already hold filler.
func stamp(data []byte, first uint64) {
	for at := 0; at < len(data); at += blockBytes {
		binary.LittleEndian.PutUint64(data[at:], first+uint64(at/blockBytes))
	}
}

// checkPlaintext reports whether data is what a read at lba may return.
func (l layout) checkPlaintext(data []byte, lba uint64) error {
	for ; len(data) > 0; data, lba = data[blockBytes:], lba+1 {
		if binary.LittleEndian.Uint64(data)&^writtenBit != lba || !bytes.Equal(data[stampBytes:blockBytes], l.content.block(int(data[stampBytes]))[stampBytes:]) {
			return fmt.Errorf("block %d has the wrong contents", lba)
		}
	}
	return nil
}

// volume is the target's ciphertext. It keeps the digest of each unit, so that I/O of that size needs no CRC.
type volume struct {
	data      []byte
	unitBytes int
	digests   [volumeBlocks]uint32
}

func newVolume() *volume {
	v := &volume{data: make([]byte, volumeBytes)}
	v.format(plain64, blockBytes)
	return v
}

// format fills the volume with blocks that the run has not written.
func (v *volume) format(l layout, unitBytes int) {
	for at := 0; at < volumeBytes; at += blockBytes {
		copy(v.data[at:], l.content.block(at/blockBytes))
	}
	stamp(v.data, 0)
	l.encrypt(v.data, 0)
	v.unitBytes = unitBytes
	v.digestUnits(0, volumeBytes)
}

func (v *volume) digestUnits(from, to int) {
	for at := from - from%v.unitBytes; at < to; at += v.unitBytes {
		v.digests[at/blockBytes] = pdu.Digest(v.data[at : at+v.unitBytes])
	}
}

func (v *volume) isUnit(offset, length int) bool {
	return length == v.unitBytes && offset&(length-1) == 0
}

func (v *volume) read(offset, length int) (data []byte, digest uint32) {
	data = v.data[offset : offset+length]
	if v.isUnit(offset, length) {
		return data, v.digests[offset/blockBytes]
	}
	return data, pdu.Digest(data)
}

// write takes the digest of a whole unit on trust, until check.
func (v *volume) write(offset int, data []byte, digest uint32) {
	copy(v.data[offset:], data)
	if v.isUnit(offset, len(data)) {
		v.digests[offset/blockBytes] = digest
	} else {
		v.digestUnits(offset, offset+len(data))
	}
}

// check decrypts the whole volume. Exactly the units that start at a written block must have changed.
func (v *volume) check(l layout, written *[volumeBlocks]bool) error {
	plaintext, codec := make([]byte, v.unitBytes), new(compressed.Codec)
	for at := 0; at < volumeBytes; at += v.unitBytes {
		lba := uint64(at / blockBytes)
		data, digest := v.read(at, v.unitBytes)
		if digest != pdu.Digest(data) {
			return fmt.Errorf("block %d reached the target with a wrong digest", lba)
		}
		if err := cmp.Or(l.decrypt(codec, plaintext, data, lba), l.checkPlaintext(plaintext, lba)); err != nil {
			return fmt.Errorf("on the target, %w", err)
		}
		for block := 0; block < len(plaintext); block += blockBytes {
			if binary.LittleEndian.Uint64(plaintext[block:])&writtenBit != 0 != written[lba] {
				return fmt.Errorf("a write to block %d was lost or misplaced", lba)
			}
		}
	}
	return nil
}
