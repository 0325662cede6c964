package target

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/google/uuid"

	"github.com/npid-project/npid/bdev"
)

// DefaultBlockBytes is the block size unless a Namespace has one.
const DefaultBlockBytes = 4096

// Namespace describes one volume.
type Namespace struct {
	Path       string // of a file; empty for memory
	Bytes      uint64 // for a file, zero takes its present size
	BlockBytes int
	// UUID is random by default. A file's is then kept beside it, in Path + ".uuid".
	UUID     uuid.UUID
	ReadOnly bool
}

// open also finds a file's UUID.
func (ns *Namespace) open() (bdev.Device, error) {
	blockBytes := cmp.Or(ns.BlockBytes, DefaultBlockBytes)
	if ns.Bytes%uint64(blockBytes) != 0 {
		return nil, fmt.Errorf("%d bytes are not a whole number of %d-byte blocks", ns.Bytes, blockBytes)
	}
	blocks := ns.Bytes / uint64(blockBytes)
	if ns.Path == "" {
		return bdev.NewMemory(blockBytes, blocks)
	}
	status, err := os.Stat(ns.Path)
	isNew := errors.Is(err, fs.ErrNotExist)
	switch {
	case isNew && blocks == 0:
		return nil, fmt.Errorf("%s does not exist: give a size to create it", ns.Path)
	case err == nil && !status.Mode().IsRegular() && ns.UUID == uuid.Nil:
		return nil, fmt.Errorf("%s is not a regular file: give its UUID", ns.Path)
	}
	file, err := bdev.OpenFile(ns.Path, bdev.FileOptions{BlockBytes: blockBytes, Blocks: blocks, ReadOnly: ns.ReadOnly})
	if err != nil {
		return nil, err
	}
	if ns.UUID == uuid.Nil {
		if ns.UUID, err = keptUUID(ns.Path+".uuid", isNew); err != nil {
			return nil, errors.Join(err, file.Close(context.Background()))
		}
	}
	return file, nil
}

// keptUUID returns the UUID at path, after storing a new one if there is none.
// A new volume never takes the UUID of one that was deleted.
func keptUUID(path string, newVolume bool) (uuid.UUID, error) {
	text, err := os.ReadFile(path)
	if newVolume || errors.Is(err, fs.ErrNotExist) {
		id := uuid.New()
		if err := writeDurably(path, id.String()+"\n"); err != nil {
			return id, fmt.Errorf("keep the volume's UUID, or give one: %w", err)
		}
		return id, nil
	} else if err != nil {
		return uuid.Nil, err
	}
	id, err := uuid.Parse(strings.TrimSpace(string(text)))
	if err != nil {
		return id, fmt.Errorf("%s: %w", path, err)
	}
	return id, nil
}

func writeDurably(path, text string) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC|os.O_SYNC, 0o644)
	if err != nil {
		return err
	}
	_, err = file.WriteString(text)
	if err = errors.Join(err, file.Close()); err != nil {
		return err
	}
	folder, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	return errors.Join(folder.Sync(), folder.Close())
}
