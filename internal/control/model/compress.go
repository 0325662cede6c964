package model

import (
	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/crypto/luks"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

const compressField = "volume.compress"

func checkCompress(spec *npidv1.VolumeSpec) error {
	if spec.Compress && spec.Encryption == nil {
		return Invalidf(compressField, "needs encryption, since a target can compress plaintext by itself")
	}
	return nil
}

// checkCompressedBlocks goes by the target's blocks and not by a LUKS2 sector, because a torn block would be unreadable.
func checkCompressedBlocks(spec *npidv1.VolumeSpec, blockBytes int) error {
	if spec.Compress && blockBytes != accel.CompressedBlockBytes {
		return Errorf(FailedPrecondition, "volume %s has blocks of %d bytes, and compress needs %d", remoteID(spec), blockBytes, accel.CompressedBlockBytes)
	}
	return nil
}

func checkHeaderCompresses(spec *npidv1.VolumeSpec, header *luks.Header) error {
	switch compressed := header.Layout().Compressed; {
	case compressed && !spec.Compress:
		return Errorf(FailedPrecondition, "the LUKS2 header of volume %s says that it is compressed; attach it with compress", remoteID(spec))
	case !compressed && spec.Compress:
		return Errorf(FailedPrecondition, "the LUKS2 header of volume %s was formatted without compress; "+
			"attach it without, and move it to a volume that is formatted with compress", remoteID(spec))
	}
	return nil
}
