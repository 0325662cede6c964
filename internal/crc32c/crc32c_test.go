package crc32c

import (
	"hash/crc32"
	"math/rand/v2"
	"testing"
)

func TestUpdateEqualsTheStandardLibrary(t *testing.T) {
	source := rand.NewChaCha8([32]byte{1})
	random, noise := rand.New(source), make([]byte, 256<<10)
	_, _ = source.Read(noise)
	check := func(size int) {
		data, crc := noise[random.IntN(len(noise)-size):][:size], random.Uint32()
		if got, want := Update(crc, data), crc32.Update(crc, castagnoli, data); got != want {
			t.Fatalf("%d bytes after %#x give %#x, want %#x", size, crc, got, want)
		}
	}
	for size := range 1100 {
		check(size)
	}
	for range 100 {
		check(random.IntN(len(noise)))
	}
}

func BenchmarkUpdate(b *testing.B) {
	data := make([]byte, 4096)
	for name, update := range map[string]func(uint32, []byte) uint32{
		"ours":     Update,
		"standard": func(crc uint32, data []byte) uint32 { return crc32.Update(crc, castagnoli, data) },
	} {
		b.Run(name, func(b *testing.B) {
			b.SetBytes(int64(len(data)))
			for b.Loop() {
				update(0, data)
			}
		})
	}
}
