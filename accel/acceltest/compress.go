package acceltest

import (
	"bytes"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/accel/xts"
	"github.com/npid-project/npid/internal/compressed"
)

const blockBytes = accel.CompressedBlockBytes

// chooseCompression is chooseCipher for a job that compresses. It mixes every form that a stored block can have.
func (r *rig) chooseCompression(j *job) []byte {
	j.parameters = accel.Cipher{
		Key: r.keys[r.random.IntN(len(r.keys))].tested, BlockBytes: blockBytes, UnitBytes: []int{512, blockBytes}[r.random.IntN(2)],
		First: xts.Tweak{Low: r.random.Uint64() >> 1}, Step: xts.Tweak{Low: 1},
	}
	plain, stored := j.input, make([]byte, len(j.input))
	for at := 0; at < len(plain); at += blockBytes {
		block, form, p := plain[at:][:blockBytes], stored[at:][:blockBytes], j.placeAt(at)
		switch r.random.IntN(6) {
		case 0: // It does not shrink.
		case 1: // Its ciphertext is a compressed block.
			r.store(p, form, make([]byte, blockBytes))
			fallthrough
		case 2: // Its ciphertext is zeroes.
			p.Key.Decrypt(block, form, p.UnitBytes, p.First, p.Step)
		case 3:
			if clear(block); j.cipher == accel.OpDecrypt {
				continue // It was never written.
			}
		default:
			clear(block[r.random.IntN(blockBytes):])
		}
		r.store(p, form, block)
	}
	if j.cipher == accel.OpEncrypt {
		return stored
	}
	j.input = stored
	return plain
}

func (j *job) placeAt(offset int) *compressed.Place {
	c := &j.parameters
	return &compressed.Place{Key: c.Key, UnitBytes: c.UnitBytes, First: c.First.Advance(c.Step, uint64(offset/c.UnitBytes)), Step: c.Step}
}

func (r *rig) store(p *compressed.Place, dst, src []byte) {
	if err := r.codec.Store(p, dst, src); err != nil {
		r.Fatal(err)
	}
}

func testDamagedBlock(r *rig) {
	j := r.newJob(shape{copies: true, compresses: true, cipher: accel.OpDecrypt, reversed: true}, 2*blockBytes)
	r.store(j.placeAt(blockBytes), j.buffer[blockBytes:], bytes.Repeat([]byte("text"), blockBytes/4))
	j.buffer[blockBytes+40]++
	r.fail(j, accel.ErrDamaged)
}
