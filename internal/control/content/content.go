// Package content looks at a volume's first blocks for signs that a key, a tweak layout or compression is a mistake.
// Decrypting raises no error, so these signs are all that there is. It never writes to the volume.
package content

import (
	"context"
	"fmt"
	"slices"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/crypto"
	"github.com/npid-project/npid/internal/compressed"
	"github.com/npid-project/npid/poller"
)

const (
	// sampleBytes reaches past the superblock of Btrfs, and is one request.
	sampleBytes = 128 << 10
	sectorBytes = 512
	// senseRepeats is how often one value must occur in a sector for that not to be noise. Random bytes do it with a
	// chance below 2^-70.
	senseRepeats = 32
)

var layouts = []crypto.Layout{crypto.Plain64, crypto.SPDKSoftware, crypto.Incr512FullLBA, crypto.JoinNegLBA, crypto.Incr512UpperLBA}

// Inspect says what looks wrong about using key, layout and compress on the ciphertext in device, or returns "".
func Inspect(ctx context.Context, p *poller.Poller, device bdev.Device, key *crypto.Key, layout crypto.Layout, compress bool) (warning string, err error) {
	info := device.Info()
	stored := make([]byte, min(sampleBytes, info.Blocks*uint64(info.BlockBytes)))
	if err := read(ctx, p, device, stored); err != nil {
		return "", err
	}
	if !isWritten(stored) {
		return "", nil
	}
	if isLUKS(stored) {
		return "it starts with a LUKS header, which the host's first writes under a raw key will destroy; detach it, and open it as LUKS", nil
	}
	// A compressed block's zeroes would make its ciphertext pass for more than noise.
	if name := plaintextFormat(stored); name != "" && !compressed.HasMagic(stored) {
		return fmt.Sprintf("it holds %s in plaintext, which the host will read as noise under a key; "+
			"unless you mean to overwrite that, detach it and attach it without a key", name), nil
	}
	sample, err := bdev.NewMemory(info.BlockBytes, uint64(len(stored)/info.BlockBytes))
	if err != nil {
		return "", err
	}
	defer func() { _ = sample.Close(context.WithoutCancel(ctx)) }() // It only unmaps.
	copy(sample.Bytes(), stored)
	best, err := bestLayout(ctx, p, sample, key, layout)
	if err != nil {
		return "", err
	}
	if best == layout {
		return compressionWarning(ctx, p, sample, key, layout, compress)
	}
	return fmt.Sprintf("its first blocks have noise in the layout %s and make sense in %s; "+
		"before the host writes or repairs anything, detach it and attach it with that layout", layout, best), nil
}

func isWritten(stored []byte) bool {
	return slices.ContainsFunc(stored, func(b byte) bool { return b != 0 })
}

func read(ctx context.Context, p *poller.Poller, device bdev.Device, into []byte) error {
	disk := bdev.NewDisk(device, bdev.DiskOptions{ReadOnly: true})
	defer disk.Close()
	return disk.Read(ctx, p, 0, into)
}

type deviceMaker func(bdev.Device, *crypto.Key, crypto.Layout) (bdev.Device, error)

func decrypt(ctx context.Context, p *poller.Poller, newDevice deviceMaker, sample *bdev.Memory, key *crypto.Key, layout crypto.Layout, into []byte) error {
	device, err := newDevice(sample, key, layout)
	if err != nil {
		return err
	}
	return read(ctx, p, device, into)
}

// bestLayout decrypts a copy of the sample in each layout. A signature would not tell them apart, since most agree at
// block 0. The chosen one wins a tie.
func bestLayout(ctx context.Context, p *poller.Poller, sample *bdev.Memory, key *crypto.Key, chosen crypto.Layout) (crypto.Layout, error) {
	newDevice := crypto.NewDevice
	if sample.Info().BlockBytes == compressed.BlockBytes {
		newDevice = crypto.NewCompressingDevice // It reads both kinds of block.
	}
	plain := make([]byte, len(sample.Bytes()))
	defer clear(plain)
	best, most := chosen, 0
	for _, layout := range layouts {
		if err := decrypt(ctx, p, newDevice, sample, key, layout, plain); isDamaged(err) {
			return chosen, nil
		} else if err != nil {
			return chosen, err
		}
		if count := sensibleSectors(plain); count > most || count == most && layout == chosen {
			best, most = layout, count
		}
	}
	if most == 0 {
		return chosen, nil
	}
	return best, nil
}

func sensibleSectors(data []byte) (count int) {
	for sector := range slices.Chunk(data, sectorBytes) {
		var repeats [256]int
		for _, b := range sector {
			repeats[b]++
		}
		if slices.Max(repeats[:]) >= senseRepeats {
			count++
		}
	}
	return count
}
