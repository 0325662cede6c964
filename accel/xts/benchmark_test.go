package xts

import (
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"testing"
)

// benchmarkKey names each run by its size, and by its unit if that is not 4096 or the whole.
func benchmarkKey(b *testing.B, prefix string, key *Key) {
	benchmarkMode := func(mode string, run func(dst, src []byte, unitBytes int)) {
		for _, c := range []struct {
			name       string
			size, unit int
		}{{"512", 512, 512}, {"4096", 4096, 4096}, {"8x512", 4096, 512}, {"131072", 128 << 10, 4096}} {
			dst, src := make([]byte, c.size), make([]byte, c.size)
			b.Run(prefix+"/"+mode+"/"+c.name, func(b *testing.B) {
				b.SetBytes(int64(c.size))
				for b.Loop() {
					run(dst, src, c.unit)
				}
			})
		}
	}
	eachMode(key, benchmarkMode)
	benchmarkMode("then-crc", func(dst, src []byte, unitBytes int) {
		key.Encrypt(dst, src, unitBytes, one, one)
		crc32.Update(0, castagnoli, dst)
	})
}

// BenchmarkXTS measures the kernel that this CPU uses.
func BenchmarkXTS(b *testing.B) {
	r := rand.New(rand.NewPCG(1, 2))
	for _, bits := range []int{128, 256} {
		benchmarkKey(b, fmt.Sprint("aes", bits), implementations[0].key(randomBytes(r, bits/4)))
	}
}

// BenchmarkOtherKernels measures, with AES-256, those that lesser CPUs use.
func BenchmarkOtherKernels(b *testing.B) {
	r := rand.New(rand.NewPCG(1, 2))
	for _, i := range implementations[1:] {
		benchmarkKey(b, i.name, i.key(randomBytes(r, 64)))
	}
}
