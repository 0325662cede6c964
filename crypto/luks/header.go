// Package luks reads and writes LUKS2 headers, as the LUKS2 On-Disk Format Specification defines them.
//
// A header comes from storage that may be hostile. [Read] bounds every offset and every cost of key derivation,
// and refuses whatever is not AES-XTS with plain64 tweaks over the whole volume.
//
// A Header is for one goroutine, and never for a poller. After a method has failed to write, read the header again.
package luks

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
)

// Errors wrap these, and say more.
var (
	ErrNoHeader    = errors.New("there is no LUKS header")
	ErrHasHeader   = errors.New("there is a LUKS header already")
	ErrUnsupported = errors.New("the LUKS2 header is damaged or not supported")
	ErrPassphrase  = errors.New("the passphrase opens no keyslot")
	ErrRefused     = errors.New("the LUKS2 header cannot be changed so")
)

func unsupported(format string, arguments ...any) error {
	return fmt.Errorf("%w: %s", ErrUnsupported, fmt.Sprintf(format, arguments...))
}

// Storage is a volume's bytes. This package uses multiples of 4096 for offsets and lengths.
type Storage interface {
	Size() uint64
	Read(ctx context.Context, offset uint64, data []byte) error
	// Write returns when the data is durable.
	Write(ctx context.Context, offset uint64, data []byte) error
}

const (
	alignment    = 4096
	minCopyBytes = 16 << 10
	maxCopyBytes = 4 << 20
)

var magics = [2]string{"LUKS\xba\xbe", "SKUL\xba\xbe"}

// binaryHeader starts each of the two copies. It is big-endian, and JSON follows it.
type binaryHeader struct {
	Magic        [6]byte
	Version      uint16
	CopyBytes    uint64
	Sequence     uint64
	Label        [48]byte
	ChecksumName [32]byte
	Salt         [64]byte
	UUID         [40]byte
	Subsystem    [48]byte
	Offset       uint64
	_            [184]byte
	Checksum     [sha256.Size]byte
}

const checksumOffset = 448

// Header is the newer of a volume's two header copies.
type Header struct {
	storage Storage
	binary  binaryHeader
	meta    metadata
	layout  Layout
	rekey   *rekeyState // nil unless a re-encryption is under way
	spare   int         // the copy to write first, because the header was not read from it
}

// Layout says where the data is, and how it is enciphered.
type Layout struct {
	DataOffset  uint64 `json:"data_offset"` // in bytes
	SectorBytes int    `json:"sector_bytes"`
	// FirstTweak is that of the first sector. Tweaks count 512 bytes, whatever the sector's size.
	FirstTweak uint64 `json:"first_tweak,omitempty"`
	// Compressed says that the header has the requirement for npid's compressed blocks.
	Compressed bool `json:"compressed,omitempty"`
}

// Layout does not change in a re-encryption.
func (h *Header) Layout() Layout { return h.layout }

// Read reads and checks a volume's header.
func Read(ctx context.Context, storage Storage) (*Header, error) {
	var newest *headerCopy
	marked, err := eachCopy(ctx, storage, func(c *headerCopy) {
		if newest == nil || c.Sequence > newest.Sequence {
			newest = c
		}
	})
	switch {
	case err != nil:
		return nil, err
	case !marked:
		return nil, ErrNoHeader
	case newest == nil:
		return nil, unsupported("no copy has version 2 and a right SHA-256 checksum")
	}
	h := &Header{storage: storage, binary: newest.binaryHeader}
	if newest.Offset == 0 {
		h.spare = 1
	}
	if err := h.parse(newest.text); err != nil {
		return nil, err
	}
	return h, nil
}

func (h *Header) parse(text []byte) error {
	if err := json.Unmarshal(text, &h.meta); err != nil {
		return unsupported("%.200v", err)
	}
	return h.check()
}

type headerCopy struct {
	binaryHeader
	text []byte
}

// eachCopy visits the copies that are whole. marked says that there was a magic number, even of LUKS1.
func eachCopy(ctx context.Context, storage Storage, visit func(*headerCopy)) (marked bool, err error) {
	block := make([]byte, alignment)
	for offset := uint64(0); offset <= maxCopyBytes && offset+alignment <= storage.Size(); offset = max(2*offset, minCopyBytes) {
		if err := storage.Read(ctx, offset, block); err != nil {
			return false, err
		}
		c := new(headerCopy)
		_, _ = binary.Decode(block, binary.BigEndian, &c.binaryHeader) // The block is long enough.
		if string(c.Magic[:]) != magics[min(offset, 1)] {
			continue
		}
		marked = true
		size := c.CopyBytes
		if c.Version != 2 || c.Offset != offset || offset != 0 && offset != size ||
			size < minCopyBytes || size > maxCopyBytes || size&(size-1) != 0 || 2*size > storage.Size() {
			continue
		}
		whole := make([]byte, size)
		if err := storage.Read(ctx, offset, whole); err != nil {
			return false, err
		}
		clear(whole[checksumOffset:][:64])
		if sha256.Sum256(whole) != c.Checksum {
			continue
		}
		c.text, _, _ = bytes.Cut(whole[alignment:], []byte{0})
		visit(c)
		if offset != 0 {
			break // Anything further on is not the header's.
		}
	}
	return marked, nil
}

// commit writes one copy at a time, so that a crash leaves one whole.
func (h *Header) commit(ctx context.Context) error {
	if err := h.check(); err != nil {
		return err
	}
	text, err := h.encode(0)
	if err != nil {
		return err
	}
	h.binary.Sequence++
	for _, index := range []int{h.spare, 1 - h.spare} {
		b := h.binary
		b.Offset, b.Checksum = uint64(index)*b.CopyBytes, [sha256.Size]byte{}
		copy(b.Magic[:], magics[index])
		rand.Read(b.Salt[:])
		whole := make([]byte, b.CopyBytes)
		_, _ = binary.Encode(whole, binary.BigEndian, &b) // The buffer is long enough.
		copy(whole[alignment:], text)
		sum := sha256.Sum256(whole)
		copy(whole[checksumOffset:], sum[:])
		if err := h.storage.Write(ctx, b.Offset, whole); err != nil {
			return fmt.Errorf("write the LUKS2 header: %w", err)
		}
	}
	return nil
}

// encode fails unless the JSON leaves spareBytes of its area free.
func (h *Header) encode(spareBytes int) ([]byte, error) {
	text, err := json.Marshal(&h.meta)
	if err == nil && uint64(len(text)+spareBytes) >= h.binary.CopyBytes-alignment {
		err = fmt.Errorf("%w: its JSON area is full", ErrRefused)
	}
	return text, err
}
