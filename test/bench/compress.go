package main

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"time"

	"github.com/npid-project/npid/internal/compressed"
)

// content is the blocks that a row's data is made of, beneath their stamps. Without any, it is filler. If there are
// several, the byte after the stamp has each one's index.
type content [][]byte

func (c content) block(index int) []byte {
	if c == nil {
		return filler
	}
	return c[index%len(c)]
}

// sampleOf takes blocks from all over data. There are many, so that a branch predictor cannot learn them.
func sampleOf(data []byte) (c content) {
	const count = 256
	for i := range count {
		c = append(c, bytes.Clone(data[len(data)/blockBytes*i/count*blockBytes:][:blockBytes]))
		c[i][stampBytes] = byte(i)
	}
	return c
}

// compressRows compare a daemon whose volumes are compressed with one whose volumes are not, on the same data.
func compressRows() (list []row) {
	half := bytes.Clone(filler)
	clear(half[blockBytes/2:])
	program, err := os.ReadFile("/proc/self/exe")
	if err != nil {
		panic(err)
	}
	contents := []content{nil, {half}, sampleOf(program)}
	add := func(tenants, depth int, delay time.Duration) {
		for kind, name := range []string{"random", "half", "program"} {
			for i, pattern := range []string{"read", "write"} {
				list = append(list, row{
					name:    fmt.Sprintf("compress-%s-vm%d-%s-qd%d", name, tenants, pattern, depth),
					shape:   shape{ioBytes: blockBytes, depth: depth, writePercent: 100 * i, delay: delay, content: contents[kind]},
					prepare: site{tenants: tenants, compress: true}.prepare(), stretch: 1,
				})
			}
		}
	}
	add(32, 4, networkDelay)
	add(1, 128, 0)
	return list
}

func (b *bench) startWithAndWithoutCompress(ctx context.Context, plan deployment, undo *cleanups) (members []member, err error) {
	for _, name := range []string{nameNpid, nameAlone} {
		plan.compress = name == nameNpid
		d, err := b.startDaemon(ctx, b.program, plan, undo)
		if err != nil {
			return nil, err
		}
		members = append(members, member{name: name, subject: &d.subject})
	}
	return members, nil
}

// encrypt works in place on whole blocks, from lba on.
func (l layout) encrypt(data []byte, lba uint64) {
	if !l.compress {
		first, step := l.tweaks(lba)
		volumeKey.Encrypt(data, data, blockBytes>>l.sectorShift, first, step)
		return
	}
	codec := new(compressed.Codec)
	for at := 0; at < len(data); at += blockBytes {
		_ = codec.Store(l.place(lba+uint64(at/blockBytes)), data[at:], data[at:]) // Only crafted data fails.
	}
}

func (l layout) decrypt(codec *compressed.Codec, dst, src []byte, lba uint64) error {
	for at := 0; at < len(src); at += blockBytes {
		p, block := l.place(lba+uint64(at/blockBytes)), src[at:][:blockBytes]
		if header, marked := codec.ReadHeader(p, block); !marked {
			volumeKey.Decrypt(dst[at:], block, p.UnitBytes, p.First, p.Step)
		} else if err := codec.Load(p, header, dst[at:], block); err != nil {
			return err
		}
	}
	return nil
}

func (l layout) place(lba uint64) *compressed.Place {
	first, step := l.tweaks(lba)
	return &compressed.Place{Key: volumeKey, UnitBytes: blockBytes >> l.sectorShift, First: first, Step: step}
}
