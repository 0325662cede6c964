package handover

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	blockFormat     = 2 // Format 1 had no sections.
	pageBytes       = 4096
	maxSections     = 64
	maxSectionBytes = 1 << 30
	flagOptional    = 1 << 0
)

// Section is one part of a Block: an array of equal records, which start as zeroes.
type Section struct {
	Tag     string // 1 to 16 bytes
	Version uint32
	// Optional lets a program that does not know the tag or the version drop the section. Otherwise it refuses the block.
	Optional bool
	// RecordBytes can grow within a version. A newer program finds zeroes in
	// the added fields, and an older one drops them.
	RecordBytes int
	// Records is a minimum: a block keeps all the records that it was saved with.
	Records int
	// Convert fills the section from the bytes of any earlier version.
	Convert func(to, from []byte, saved Section) error
	// Offset is where a saved section lies in its file. OpenBlock chooses the offsets of a layout.
	Offset int
}

func (s Section) bytes() int { return s.RecordBytes * s.Records }

// Find returns the section that has a tag, or else one with no records.
func Find(sections []Section, tag string) Section {
	if i := slices.IndexFunc(sections, func(s Section) bool { return s.Tag == tag }); i >= 0 {
		return sections[i]
	}
	return Section{}
}

// table starts a block's file. It never changes once it is written.
type table struct {
	Magic   [8]byte
	Format  uint32
	Count   uint32
	Entries [maxSections]tableEntry
}

type tableEntry struct {
	Tag                  [16]byte
	Version, Flags       uint32
	RecordBytes, Records uint32
	Offset               uint64
}

func encodeTable(magic string, sections []Section) []byte {
	t := table{Format: blockFormat, Count: uint32(len(sections))}
	copy(t.Magic[:], magic)
	for i, s := range sections {
		e := &t.Entries[i]
		*e = tableEntry{Version: s.Version, RecordBytes: uint32(s.RecordBytes), Records: uint32(s.Records), Offset: uint64(s.Offset)}
		copy(e.Tag[:], s.Tag)
		if s.Optional {
			e.Flags = flagOptional
		}
	}
	page := make([]byte, pageBytes)
	_, _ = binary.Encode(page, binary.LittleEndian, &t) // It fits.
	return page
}

// ReadSections returns the sections of a block's file, which must start with the 8 bytes of magic.
// It checks that they are distinct, in order and within the file.
func ReadSections(fd int, magic string) ([]Section, error) {
	var t table
	var stat unix.Stat_t
	page := make([]byte, pageBytes)
	_, err := unix.Pread(fd, page, 0)
	_, _ = binary.Decode(page, binary.LittleEndian, &t) // It fits.
	switch err = errors.Join(err, unix.Fstat(fd, &stat)); {
	case err != nil:
		return nil, err
	case string(t.Magic[:]) != magic:
		return nil, errors.New("it is no state block")
	case t.Format != blockFormat:
		return nil, fmt.Errorf("it has format %d, and this program knows %d", t.Format, blockFormat)
	case t.Count == 0 || t.Count > maxSections:
		return nil, fmt.Errorf("it has %d sections", t.Count)
	}
	var sections []Section
	end, fileBytes := uint64(pageBytes), uint64(stat.Size)
	for _, e := range t.Entries[:t.Count] {
		tag, size := strings.TrimRight(string(e.Tag[:]), "\x00"), uint64(e.RecordBytes)*uint64(e.Records)
		if size == 0 || size > maxSectionBytes || e.Offset < end || e.Offset > fileBytes || size > fileBytes-e.Offset ||
			Find(sections, tag).Records > 0 {
			return nil, fmt.Errorf("the entry of section %q is damaged", tag)
		}
		end = e.Offset + size
		sections = append(sections, Section{
			Tag: tag, Version: e.Version, Optional: e.Flags&flagOptional != 0,
			RecordBytes: int(e.RecordBytes), Records: int(e.Records), Offset: int(e.Offset),
		})
	}
	return sections, nil
}

// CopySection copies records to a part of another file that is all zeroes, and keeps that sparse.
// It cuts off the end of a record that is too long. It fails if a record that is in use has no place.
func CopySection(toFD int, to Section, fromFD int, from Section) (err error) {
	records, size := min(to.Records, from.Records), min(to.RecordBytes, from.RecordBytes)
	err = eachUsedPage(fromFD, from.Offset+records*from.RecordBytes, (from.Records-records)*from.RecordBytes, func(int, []byte) error {
		return fmt.Errorf("section %q uses more than %d records", from.Tag, records)
	})
	if to.RecordBytes == from.RecordBytes {
		records, size = 1, records*size
	}
	for i := 0; i < records && err == nil; i++ {
		err = eachUsedPage(fromFD, from.Offset+i*from.RecordBytes, size, func(at int, page []byte) error {
			_, err := unix.Pwrite(toFD, page, int64(to.Offset+i*to.RecordBytes+at))
			return err
		})
	}
	return err
}

// Fingerprint returns a short name for the first size bytes of a sparse file.
func Fingerprint(fd, size int) (string, error) {
	hash := sha256.New()
	err := eachUsedPage(fd, 0, size, func(at int, page []byte) error {
		hash.Write(binary.LittleEndian.AppendUint64(nil, uint64(at)))
		hash.Write(page)
		return nil
	})
	return fmt.Sprintf("%.16x", hash.Sum(nil)), err
}

// eachUsedPage visits the pages of a range that are not all zeroes.
// It reads the file, because reading a hole through a mapping would allocate memory for it.
func eachUsedPage(fd, offset, size int, visit func(at int, page []byte) error) error {
	var buffer, zeroes [pageBytes]byte
	for at := 0; at < size; at += pageBytes {
		if data, err := unix.Seek(fd, int64(offset+at), unix.SEEK_DATA); err == nil {
			at = int(data) - offset
		} else if errors.Is(err, unix.ENXIO) { // The rest is a hole.
			break
		}
		page := buffer[:max(min(pageBytes, size-at), 0)]
		n, err := unix.Pread(fd, page, int64(offset+at))
		if err == nil && !bytes.Equal(page[:n], zeroes[:n]) {
			err = visit(at, page[:n])
		}
		if err != nil {
			return err
		}
	}
	return nil
}
