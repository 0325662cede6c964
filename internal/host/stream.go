package host

import (
	"context"
	"errors"
	"fmt"
	"io"
)

const streamBytes = 1 << 20

// CopyTo writes length bytes from offset to w. Length 0 means all the rest.
func (d *Disk) CopyTo(ctx context.Context, w io.Writer, offset, length int64) error {
	s, err := d.span(Span{offset, length})
	if err != nil {
		return err
	}
	buffer := make([]byte, streamBytes)
	for end := offset + s.Length; offset < end; offset += streamBytes {
		chunk := buffer[:min(end-offset, streamBytes)]
		if err := d.ReadAt(ctx, chunk, offset); err != nil {
			return err
		}
		if _, err := w.Write(chunk); err != nil {
			return err
		}
	}
	return nil
}

// CopyFrom stores all of r from offset on, and flushes. It returns how much it stored.
func (d *Disk) CopyFrom(ctx context.Context, r io.Reader, offset int64) (stored int64, err error) {
	buffer := make([]byte, streamBytes)
	for {
		n, readErr := io.ReadFull(r, buffer)
		fits := min(int64(n), max(d.Bytes()-offset-stored, 0))
		if err := d.WriteAt(ctx, buffer[:fits], offset+stored); err != nil {
			return stored, err
		}
		stored += fits
		switch {
		case fits < int64(n):
			return stored, errors.Join(fmt.Errorf("the namespace ends after %d bytes of the input", stored), d.Flush(ctx))
		case errors.Is(readErr, io.EOF), errors.Is(readErr, io.ErrUnexpectedEOF):
			return stored, d.Flush(ctx)
		case readErr != nil:
			return stored, readErr
		}
	}
}
