package accel_test

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/npid-project/npid/accel"
)

// BenchmarkColdPages moves 128 KiB at a time to or from random pages of a host whose memory fits in no cache.
func BenchmarkColdPages(b *testing.B) {
	const size = 128 << 10
	host := &flatSpace{memory: bytes.Repeat([]byte{2}, 256<<20)}
	for _, direction := range []string{"write", "read"} {
		b.Run(direction, func(b *testing.B) {
			channel, cipher, random := newChannel(b, accel.Inline(), 1<<20), newCipher(b), rand.New(rand.NewPCG(1, 2))
			region, buffer := accel.Region{Space: host, Extents: make([]accel.Extent, size/pageBytes)}, bytes.Repeat([]byte{1}, size)
			var s accel.Sequence
			check := func(err error) {
				if err != nil {
					b.Fatal(err)
				}
			}
			b.SetBytes(size)
			for b.Loop() {
				for i := range region.Extents {
					region.Extents[i] = accel.Extent{Address: uint64(random.IntN(len(host.memory)/pageBytes) * pageBytes), Length: pageBytes}
				}
				s.Begin(channel, size)
				s.AppendCopy(&region)
				if direction == "write" {
					s.AppendEncrypt(cipher)
					s.AppendCRC32C()
				} else {
					s.AppendDecrypt(cipher)
					s.AppendCRC32C()
					s.Reverse()
				}
				s.Bind(buffer)
				s.Finish(check)
			}
		})
	}
}
