package compressed

import (
	"bytes"
	"crypto/aes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"hash/crc32"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/npid-project/npid/accel/xts"
)

var key, key2 = bytes.Repeat([]byte{1}, 32), bytes.Repeat([]byte{2}, 32)

func placeAt(t testing.TB, lba uint64) *Place {
	expanded, err := xts.NewKey(key, key2)
	if err != nil {
		t.Fatal(err)
	}
	return &Place{Key: expanded, UnitBytes: BlockBytes, First: xts.Tweak{Low: lba}, Step: xts.Tweak{Low: 1}}
}

// noise is a block of so many random bytes, and then zeroes.
func noise(seed byte, size int) []byte {
	block := make([]byte, BlockBytes)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(block[:size]) // It never fails.
	return block
}

func text() []byte { return bytes.Repeat([]byte("sixteen letters."), BlockBytes/16) }

func decrypted(p *Place, stored []byte) []byte {
	plain := make([]byte, BlockBytes)
	p.Key.Decrypt(plain, stored, p.UnitBytes, p.First, p.Step)
	return plain
}

func (c *Codec) read(p *Place, stored []byte) ([]byte, error) {
	plain := make([]byte, BlockBytes)
	if h, marked := c.ReadHeader(p, stored); marked {
		return plain, c.Load(p, h, plain, stored)
	}
	if bytes.Equal(stored, zeroes[:]) {
		return plain, nil
	}
	return decrypted(p, stored), nil
}

// roundTrip returns the stored form of a block that reads back.
func (c *Codec) roundTrip(t testing.TB, p *Place, plain []byte) []byte {
	t.Helper()
	stored := noise(255, BlockBytes)
	if err := c.Store(p, stored, plain); err != nil {
		t.Fatal(err)
	}
	if got, err := c.read(p, stored); err != nil || !bytes.Equal(got, plain) {
		t.Fatalf("a block does not read back: %v", err)
	}
	return stored
}

func TestLengthsAreCoarse(t *testing.T) {
	c, p, kept := new(Codec), placeAt(t, 7), map[int]bool{}
	for size := range BlockBytes + 1 {
		plain := noise(byte(size), size)
		stored := c.roundTrip(t, p, plain)
		if !HasMagic(stored) {
			if size < 3000 || !bytes.Equal(decrypted(p, stored), plain) {
				t.Fatalf("%d random bytes are neither compressed nor ordinary ciphertext", size)
			}
			continue
		}
		length := (len(bytes.TrimRight(stored, "\x00")) + 15) &^ 15
		if kept[length] = true; length%256 != 208 || length > size+400 {
			t.Fatalf("%d random bytes keep %d", size, length)
		}
	}
	if len(kept) != 15 {
		t.Errorf("blocks keep %d different lengths", len(kept))
	}
}

func TestEqualBlocksAreStoredDifferentlyInTwoPlaces(t *testing.T) {
	c := new(Codec)
	here, there := c.roundTrip(t, placeAt(t, 7), text()), c.roundTrip(t, placeAt(t, 8), text())
	wantAllChanged(t, here, there)
}

func TestAChangeHidesWhereTheStreamEnds(t *testing.T) {
	c, p, plain := new(Codec), placeAt(t, 7), noise(1, 1000)
	before := c.roundTrip(t, p, plain)
	plain[500]++
	wantAllChanged(t, before, c.roundTrip(t, p, plain))
}

func wantAllChanged(t *testing.T, before, after []byte) {
	t.Helper()
	for at := markerOffset; !bytes.Equal(before[at:at+16], zeroes[:16]); at += 16 {
		if bytes.Equal(before[at:at+16], after[at:at+16]) {
			t.Errorf("the 16 bytes at %d have not changed", at)
		}
	}
}

// The host here has the key, and so can choose its ciphertext.
func TestCiphertextThatLooksSpecialReadsBack(t *testing.T) {
	c, p := new(Codec), placeAt(t, 7)
	forged := c.roundTrip(t, p, text())
	forged[markerOffset]++
	for _, lookalike := range [][]byte{zeroes[:], c.roundTrip(t, p, text()), forged, c.roundTrip(t, placeAt(t, 8), text())} {
		for range 5 {
			lookalike = c.roundTrip(t, p, decrypted(p, lookalike))
		}
	}
	deepest := noise(1, BlockBytes)
	c.putHeader(p, deepest, Header{depth: math.MaxUint64 - 1})
	deepest = c.roundTrip(t, p, decrypted(p, deepest))
	if err := c.Store(p, make([]byte, BlockBytes), decrypted(p, deepest)); !errors.Is(err, ErrTooDeep) {
		t.Errorf("a block that cannot be escaped gave %v", err)
	}
}

func TestDamageIsReported(t *testing.T) {
	c, p := new(Codec), placeAt(t, 7)
	stored := c.roundTrip(t, p, noise(1, 1000))
	for at := headerBytes; at < headerBytes+1000; at++ {
		stored[at]++
		if _, err := c.read(p, stored); !errors.Is(err, ErrDamaged) {
			t.Fatalf("damage at byte %d gave %v", at, err)
		}
		stored[at]--
	}
	c.putHeader(p, stored, Header{streamBytes: math.MaxUint16})
	if _, err := c.read(p, stored); !errors.Is(err, ErrDamaged) {
		t.Errorf("a length past the block gave %v", err)
	}
}

// Each stream would fill the block. One that copied from outside it could show the block before, which is anyone's.
func TestAMatchMustStartInItsBlock(t *testing.T) {
	c, p, stored := new(Codec), placeAt(t, 7), make([]byte, BlockBytes)
	for offset, want := range []error{ErrDamaged, nil, ErrDamaged} {
		stream := slices.Concat([]byte{0x1f, 'a', byte(offset), 0}, bytes.Repeat([]byte{255}, 15), []byte("\xef\xc0twelve bytes"))
		c.seal(p, stored, copy(c.stream[:], stream))
		if _, err := c.read(p, stored); !errors.Is(err, want) {
			t.Errorf("a match %d bytes back gave %v", offset, err)
		}
	}
}

// Every later release must read these. Each line is a block at LBA 7 in hexadecimal, less its last zeroes.
func TestStoredBlocksOpen(t *testing.T) {
	c, p := new(Codec), placeAt(t, 7)
	file, err := os.ReadFile("testdata/format1.txt")
	if err != nil {
		t.Fatal(err)
	}
	var blocks [][]byte
	for _, line := range strings.Fields(string(file)) {
		block := make([]byte, BlockBytes)
		if _, err := hex.Decode(block, []byte(line)); err != nil {
			t.Fatal(err)
		}
		blocks = append(blocks, block)
	}
	for i, want := range [][]byte{text(), zeroes[:], noise(1, 600), decrypted(p, zeroes[:]), decrypted(p, blocks[0])} {
		if got, err := c.read(p, blocks[i]); err != nil || !bytes.Equal(got, want) {
			t.Errorf("block %d reads wrongly: %v", i, err)
		}
	}
}

// referenceXTS decrypts one data unit as IEEE 1619 has it.
func referenceXTS(tweak, data []byte) (plain []byte) {
	first, _ := aes.NewCipher(key)
	second, _ := aes.NewCipher(key2)
	mask := make([]byte, 16)
	second.Encrypt(mask, tweak)
	for block := range slices.Chunk(bytes.Clone(data), 16) {
		for i := range block {
			block[i] ^= mask[i]
		}
		first.Decrypt(block, block)
		carry := mask[15] >> 7 * 0x87
		for i := range block {
			block[i] ^= mask[i]
			mask[i], carry = mask[i]<<1^carry, mask[i]>>7
		}
		plain = append(plain, block...)
	}
	return plain
}

func TestFormatIsAsDocumented(t *testing.T) {
	stored := new(Codec).roundTrip(t, placeAt(t, 7), text())
	marker := referenceXTS([]byte{0: 7, 7: 0x80, 15: 0x80}, stored[16:32])
	payload := referenceXTS(stored[16:32], stored[32:208])
	stream := payload[:binary.LittleEndian.Uint16(marker[12:])]
	want := binary.LittleEndian.AppendUint32(make([]byte, 8), crc32.Checksum(stream, crc32.MakeTable(crc32.Castagnoli)))
	if string(stored[:16]) != "npidLZ4\x01\x00\x00\x00\x00\x00\x00\x00\x00" || !bytes.Equal(marker, append(want, byte(len(stream)), 0, 0, 0)) {
		t.Errorf("the header is %x, and its marker holds %x", stored[:32], marker)
	}
	// The first sequence has 16 literals, and a match 16 bytes back.
	if !bytes.HasPrefix(stream, []byte("\xff\x01sixteen letters.\x10\x00")) || len(bytes.TrimRight(payload, "\x00")) != len(stream) {
		t.Errorf("the payload is %q", payload)
	}
}

// Whatever stream a block has, it gives an error or a whole block, with nothing of the block before.
func FuzzLoad(f *testing.F) {
	c, other, p := new(Codec), new(Codec), placeAt(f, 7)
	whole := bytes.Clone(c.stream[:c.compress(text())])
	for _, seed := range [][]byte{whole, whole[:len(whole)-1], append(whole, whole...), []byte("\x10a"), []byte("\x1fa\x00\x00\xff\xff"), []byte("\x0f\xff\xff")} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, stream []byte) {
		stored := make([]byte, BlockBytes)
		c.seal(p, stored, copy(c.stream[:maxStreamBytes], stream))
		copy(other.plain[:], text())
		copy(other.stream[:], text())
		clear(c.plain[:])
		got, err := c.read(p, stored)
		if again, otherErr := other.read(p, stored); !bytes.Equal(got, again) || !errors.Is(otherErr, err) {
			t.Errorf("the result depends on the block before: %v, %v", err, otherErr)
		}
	})
}

func FuzzStore(f *testing.F) {
	c, p := new(Codec), placeAt(f, 7)
	f.Add(text())
	f.Add(noise(1, 3700))
	f.Add(c.roundTrip(f, p, text()))
	f.Fuzz(func(t *testing.T, data []byte) {
		block := make([]byte, BlockBytes)
		copy(block, data)
		if !bytes.Equal(c.roundTrip(t, p, block), new(Codec).roundTrip(t, p, block)) {
			t.Error("the stored form depends on the block before")
		}
		c.roundTrip(t, p, decrypted(p, block))
	})
}

func BenchmarkStore(b *testing.B) {
	c, p, stored := new(Codec), placeAt(b, 7), make([]byte, BlockBytes)
	for name, plain := range map[string][]byte{"noise": noise(1, BlockBytes), "half": noise(1, BlockBytes/2), "zeroes": zeroes[:]} {
		b.Run(name, func(b *testing.B) {
			b.SetBytes(BlockBytes)
			for b.Loop() {
				if err := c.Store(p, stored, plain); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
