package ublk

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/google/uuid"
)

// links is a folder with a symbolic link to each disk, named by its volume's id. It gives users a stable name,
// and tells a successor which volumes may have a disk.
type links string

func (l links) path(volume uuid.UUID) string { return filepath.Join(string(l), volume.String()) }

func (l links) volumes() (volumes []uuid.UUID, err error) {
	entries, err := os.ReadDir(string(l))
	for _, entry := range entries {
		if volume, err := uuid.Parse(entry.Name()); err == nil && entry.Type() == fs.ModeSymlink {
			volumes = append(volumes, volume)
		}
	}
	return volumes, err
}

func (l links) set(volume uuid.UUID, id uint32) error {
	if target, _ := os.Readlink(l.path(volume)); target == diskPath(id) {
		return nil
	}
	if err := l.remove(volume); err != nil {
		return err
	}
	return os.Symlink(diskPath(id), l.path(volume))
}

func (l links) remove(volume uuid.UUID) error {
	if err := os.Remove(l.path(volume)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
