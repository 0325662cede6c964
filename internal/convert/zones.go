package convert

import (
	"context"
	"math"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/crypto/luks"
)

const zoneParts = 4

// zone is a part of the disk that is quiesced, and converted in memory. Nothing of it has been written yet.
type zone struct {
	start, end uint64 // the last zone ends at luks.All
	data       []byte // under the new key
	written    []bool // by block; nil if none is
	checksums  []byte // of the old sectors
	resume     func()
}

// convertZones converts one zone, and further ones while more says so. It reads, hashes and enciphers each while
// the one before is being written. Every write keeps its place in the order that recovery relies on.
func (r *Rekey) convertZones(ctx context.Context, zoneBytes int, more func() bool) (bytes int, err error) {
	reading, stopReading := context.WithCancel(ctx)
	zones, start, size, checksum := make(chan *zone), r.done.Load(), min(uint64(zoneBytes), r.header.MaxHotBytes()), r.header.Checksummer()
	var readErr error
	go func() {
		defer close(zones)
		// A zone is taken only once the one before is written, so two buffers are enough.
		for turn := 0; start != luks.All && (turn == 0 || more()); turn++ {
			var z *zone
			if z, readErr = r.readZone(reading, start, size, &r.buffers[turn%2], checksum); readErr != nil {
				return
			}
			zones <- z
			start = z.end
		}
	}()
	defer func() {
		stopReading()
		for unused := range zones {
			unused.resume()
		}
	}()

	for z := <-zones; z != nil; {
		if err := r.writeZone(ctx, z); err != nil {
			return bytes, err
		}
		bytes += len(z.data)
		end := z.end
		select {
		case z = <-zones:
		default:
			z = nil
		}
		if z != nil { // Its first commit also records the end of this one.
			continue
		}
		if err := r.advance(ctx, end); err != nil {
			return bytes, err
		}
		z = <-zones
	}
	return bytes, readErr
}

func (r *Rekey) readZone(ctx context.Context, start, size uint64, buffer *[]byte, checksum func([]byte) []byte) (_ *zone, err error) {
	blockBytes, blocks := uint64(r.device.blockBytes), uint64(math.MaxUint64)
	if size < r.size()-start { // The last zone also holds whatever the volume gains meanwhile.
		blocks = size / blockBytes
	}
	z := &zone{start: start, end: start + size}
	if z.resume, err = r.disk.Quiesce(ctx, start/blockBytes, blocks); err != nil {
		return nil, err
	}
	if left := r.size() - start; left <= size {
		size, z.end = left, luks.All
	}
	z.data = sized(buffer, int(size))
	if err = r.storage.Flush(ctx); err == nil {
		err = r.fill(ctx, z, checksum)
	}
	if err != nil {
		z.resume()
		return nil, err
	}
	return z, nil
}

// fill works on a zone's parts at once, so that the first is hashed while the last is still being read.
func (r *Rekey) fill(ctx context.Context, z *zone, checksum func([]byte) []byte) error {
	partBytes := max(len(z.data)/zoneParts&^(accel.MaxBlockBytes-1), accel.MaxBlockBytes)
	parts := slices.Collect(slices.Chunk(z.data, partBytes))
	sums, written := make([][]byte, len(parts)), make([][]bool, len(parts))
	var working errgroup.Group
	for i, part := range parts {
		working.Go(func() error {
			start := z.start + uint64(i*partBytes)
			err := r.storage.Read(ctx, r.device.layout.DataOffset+start, part)
			if err == nil && !isZero(part) {
				sums[i] = checksum(part)
				written[i] = r.recipher(part, start, r.old, r.next)
			}
			return err
		})
	}
	if err := working.Wait(); err != nil || !slices.ContainsFunc(sums, func(s []byte) bool { return s != nil }) {
		return err
	}
	for i, part := range parts {
		if sums[i] == nil {
			sums[i], written[i] = checksum(part), make([]bool, len(part)/r.device.blockBytes)
		}
	}
	z.checksums, z.written = slices.Concat(sums...), slices.Concat(written...)
	return nil
}

// writeZone leaves the zone hot and held. The one before it may still be so, and is released.
func (r *Rekey) writeZone(ctx context.Context, z *zone) error {
	earlier := r.resume
	r.resume = func() {
		if z.resume(); earlier != nil {
			earlier()
		}
	}
	var err error
	if z.written != nil {
		err = r.header.Protect(ctx, luks.Progress{Done: z.start, Hot: uint64(len(z.data))}, z.checksums)
	} else if earlier != nil {
		err = r.header.Advance(ctx, z.start)
	}
	if err != nil {
		return err
	}
	r.resume = earlier
	r.release(z.start)
	if r.resume = z.resume; z.written == nil {
		return nil
	}
	return r.write(ctx, z.start, z.data, z.written)
}
