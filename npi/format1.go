package npi

import (
	"encoding/binary"
	"fmt"
	"slices"
	"unsafe"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/handover"
)

// Format 1 of the state block is one struct, with no list of sections. Release ebb7979 reads no other.
const (
	format1Header = blockMagic + "\x01\x00\x00\x00"
	format1Bytes  = 2 << 20
)

// format1 describes that struct as version 1 of each section, whose fields are
// in testdata/layout. It must never change, so it uses no constant or type of today's.
var format1 = []handover.Section{
	{Tag: "device", Version: 1, Offset: 0xc, RecordBytes: 4, Records: 1},
	{Tag: "mapping-serial", Version: 1, Offset: 0x10, RecordBytes: 8, Records: 1},
	{Tag: "registers", Version: 1, Offset: 0x30, RecordBytes: 80, Records: 1},
	{Tag: "config", Version: 1, Offset: 0x80, RecordBytes: 256, Records: 1},
	{Tag: "link", Version: 1, Offset: 0x1000, RecordBytes: 32 << 10, Records: 1},
	{Tag: "mappings", Version: 1, Offset: 0x9000, RecordBytes: 48, Records: 512},
	{Tag: "doorbells", Version: 1, Offset: 0xf000, RecordBytes: 64, Records: 130},
	{Tag: "sqs", Version: 1, Offset: 0x11080, RecordBytes: 64, Records: 65},
	{Tag: "cqs", Version: 1, Offset: 0x120c0, RecordBytes: 64, Records: 65},
	{Tag: "slots", Version: 1, Offset: 0x13100, RecordBytes: 256 * 96, Records: 65},
	{Tag: "controller", Version: 1, Offset: 0x199100, RecordBytes: 10880, Records: 1},
}

func isFormat1(fd int) bool {
	var header [len(format1Header)]byte
	var stat unix.Stat_t
	_, err := unix.Pread(fd, header[:], 0)
	return err == nil && string(header[:]) == format1Header && unix.Fstat(fd, &stat) == nil && stat.Size == format1Bytes
}

// storeRollbackCopy replaces the stored block with a copy in format 1, so that hosts keep their disks if
// the successor is release ebb7979. The block itself stays stored, under a name made from the copy's
// contents. A successor therefore finds it only if no program has changed the copy since.
func (f *Function) storeRollbackCopy() error {
	file := f.block.file
	fd, err := handover.NewFile([]byte(format1Header), format1Bytes)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	// First, since it takes serial numbers.
	if err := f.copyMappingsToFormat1(fd, handover.Find(format1, "mappings")); err != nil {
		return err
	}
	for _, to := range format1 {
		from := handover.Find(file.Sections, to.Tag)
		if from.Version != to.Version {
			return fmt.Errorf("format 1 cannot hold version %d of section %q", from.Version, to.Tag)
		}
		if to.Tag == "mappings" {
			continue
		}
		if err := handover.CopySection(fd, to, file.FD, from); err != nil {
			return err
		}
	}
	if err := f.packSlots(fd); err != nil {
		return err
	}
	name, err := f.originalName(fd)
	if err == nil {
		err = f.config.Store.Put(name, file.FD)
	}
	if err != nil {
		return err
	}
	return f.config.Store.Put(f.blockName(), fd)
}

// packSlots moves the commands of each queue that has used more slots than format 1 has to the first
// slots of the copy. If they do not fit, the release finds that queue damaged and waits for a reset.
func (f *Function) packSlots(rollbackCopy int) error {
	slots, cqs := handover.Find(format1, "slots"), handover.Find(format1, "cqs")
	room := slots.RecordBytes / int(unsafe.Sizeof(slot{}))
	for id := range f.block.cqs {
		record, all := &f.block.cqs[id], f.block.slots[id]
		if int(record.slotsUsed) <= room || int(record.slotsUsed) > len(all) {
			continue
		}
		used := slices.DeleteFunc(slices.Clone(all[:record.slotsUsed]), func(s slot) bool { return s.state == slotFree })
		if len(used) > room {
			f.log.Warn("after a rollback to a release with state block format 1, the host would have to reset the controller",
				zap.Int("queue", id), zap.Int("commands", len(used)))
			continue
		}
		packed := unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(used))), len(used)*int(unsafe.Sizeof(slot{})))
		if _, err := unix.Pwrite(rollbackCopy, packed, int64(slots.Offset+id*slots.RecordBytes)); err != nil {
			return err
		}
		count := binary.LittleEndian.AppendUint32(nil, uint32(len(used)))
		if _, err := unix.Pwrite(rollbackCopy, count, int64(cqs.Offset+id*cqs.RecordBytes+int(unsafe.Offsetof(record.slotsUsed)))); err != nil {
			return err
		}
	}
	return nil
}

func (f *Function) originalPrefix() string { return f.blockName() + "." }

func (f *Function) originalName(rollbackCopy int) (string, error) {
	fingerprint, err := handover.Fingerprint(rollbackCopy, format1Bytes)
	return f.originalPrefix() + fingerprint, err
}

// openFormat1 converts a block of format 1, unless it is a rollback copy whose original this program can read.
// It returns the name of that original, if there is one, for the caller to remove.
func (f *Function) openFormat1(fd int) (b *block, originalName string, err error) {
	originalName, _ = f.originalName(fd) // After an error it names nothing.
	if original, ok := f.config.Store.Take(originalName); ok {
		b, _ = openFormat2(original)
		_ = unix.Close(original)
	}
	if b == nil {
		b, err = openBlock(fd, format1)
	}
	return b, originalName, err
}
