package xts

import (
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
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

// BenchmarkDigestCost reports the speed of encrypting with the CRC as a share of that without, for each kernel.
// It is the median over short pairs of runs, so that a busy machine does not sway it.
func BenchmarkDigestCost(b *testing.B) {
	const unitBytes, runBytes = 4096, 512 << 10
	for _, i := range implementations {
		key := i.key(randomBytes(rand.New(rand.NewPCG(1, 2)), 64))
		for _, size := range []int{unitBytes, 128 << 10} {
			dst, src := make([]byte, size), make([]byte, size)
			speed := func(m mode) float64 {
				start := time.Now()
				for range runBytes / size {
					key.kernel.run(m, dst, src, unitBytes, one, one, 0)
				}
				return runBytes / float64(time.Since(start))
			}
			b.Run(fmt.Sprint(i.name, "/", size), func(b *testing.B) {
				var speeds, shares []float64
				for b.Loop() {
					alone := speed(encrypt)
					speeds, shares = append(speeds, alone), append(shares, speed(encryptAndDigest)/alone)
				}
				slices.Sort(speeds)
				slices.Sort(shares)
				b.ReportMetric(speeds[len(speeds)/2], "GB/s-alone")
				b.ReportMetric(shares[len(shares)/2], "share")
			})
		}
	}
}
