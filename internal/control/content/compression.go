package content

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/crypto"
	"github.com/npid-project/npid/internal/compressed"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/poller"
)

// Compressed is the one warning that chance cannot cause, since it rests on a keyed marker.
const Compressed = "it was written with compress, and its compressed blocks cannot be read without; attach it with compress, " +
	"or with a new key if you mean to overwrite it"

// compressionWarning looks at a copy of the sample, whose key and layout show no other sign of being wrong.
func compressionWarning(ctx context.Context, p *poller.Poller, sample *bdev.Memory, key *crypto.Key, layout crypto.Layout, compress bool) (string, error) {
	if sample.Info().BlockBytes != compressed.BlockBytes {
		return "", nil
	}
	stored := slices.Collect(slices.Chunk(sample.Bytes(), compressed.BlockBytes))
	plain, decompressed := make([]byte, len(sample.Bytes())), make([]byte, len(sample.Bytes()))
	defer clear(plain)
	defer clear(decompressed)
	err := cmp.Or(decrypt(ctx, p, crypto.NewDevice, sample, key, layout, plain),
		decrypt(ctx, p, crypto.NewCompressingDevice, sample, key, layout, decompressed))
	switch marked := isDamaged(err) || err == nil && !bytes.Equal(plain, decompressed); {
	case marked && compress:
		return "", nil
	case marked:
		return Compressed, nil
	case err != nil:
		return "", err
	case slices.ContainsFunc(stored, compressed.HasMagic):
		return "it holds blocks that were compressed under another key or layout, which the host will read as noise; " +
			"unless you mean to overwrite them, detach it and check the key", nil
	case !compress:
		return "", nil
	}
	codec := new(compressed.Codec)
	defer func() { *codec = compressed.Codec{} }()
	for i, block := range stored {
		if isWritten(block) && codec.Shrinks(plain[i*compressed.BlockBytes:]) {
			return "it was written without compress; it reads correctly, but once the host writes, neither cryptsetup nor " +
				"an attach without compress can read all of it", nil
		}
	}
	return "", nil
}

// isDamaged is true if a read of the sample has met a marked block that does not decompress.
func isDamaged(err error) bool {
	refusal, _ := errors.AsType[nvme.StatusError](err)
	return refusal.Status.Code() == nvme.UnrecoveredReadError
}
