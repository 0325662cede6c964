package auth

import (
	"bytes"
	"encoding/base64"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"slices"
	"strings"
)

const (
	secretPrefix = "DHHC-1"
	tlsPrefix    = "NVMeTLSkey-1"
	// exportedPrefix is how `nvme tls-key --export` writes a derived key with a version 0 identity.
	exportedPrefix = "NVMeTLSkey-0"

	// maxFileBytes stops a wrong path, such as a disk image, from being read whole.
	maxFileBytes = 16 << 10
	crcBytes     = 4
)

// material keeps key bytes out of logs. fmt ignores the methods of a value in an unexported field and prints its
// contents, but it prints a pointer to a string only as an address.
type material struct{ key *string }

func newMaterial(key []byte) material {
	s := string(key)
	return material{&s}
}

func (m material) bytes() []byte { return []byte(*m.key) }

// String hides the key.
func (material) String() string { return "[redacted]" }

// Format hides the key from every verb.
func (m material) Format(f fmt.State, _ rune) { _, _ = io.WriteString(f, m.String()) }

// MarshalText hides the key from JSON and YAML.
func (m material) MarshalText() ([]byte, error) { return []byte(m.String()), nil }

// parseKey decodes "<prefix>:<hash>:<base64 of the key and its CRC-32>:", the form of both secrets and TLS keys
// (NVMe 2.1, 8.3.4.5.8; NVMe/TCP 1.0, 3.6.1.5). maker is the command that makes such a key.
func parseKey(text, prefix, maker string, sizes ...int) (key []byte, transform Hash, err error) {
	line, err := Line(text)
	if err != nil {
		return nil, 0, err
	}
	fields := strings.Split(strings.TrimSuffix(line, ":"), ":")
	if !strings.EqualFold(fields[0], prefix) {
		return nil, 0, wrongKind(fields[0], prefix, maker)
	}
	if len(fields) != 3 {
		return nil, 0, fmt.Errorf("the key must have the form %s:<hash>:<base64>: and nothing after it", prefix)
	}
	id := slices.Index([]string{"00", "01", "02", "03"}, fields[1])
	if id < 0 {
		return nil, 0, errors.New("the key's second field must be 00, 01, 02 or 03")
	}
	raw, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(fields[2], "="))
	if err != nil {
		return nil, 0, errors.New("the key's third field is not base64; copy the key again")
	}
	size := len(raw) - crcBytes
	if !slices.Contains(sizes, size) {
		return nil, 0, fmt.Errorf("the key holds %d bytes, not one of %v; it may be cut short", max(size, 0), sizes)
	}
	if crc32.ChecksumIEEE(raw[:size]) != binary.LittleEndian.Uint32(raw[size:]) {
		return nil, 0, errors.New("the key's checksum is wrong; copy the key again")
	}
	return raw[:size], Hash(id), nil
}

func wrongKind(got, want, maker string) error {
	switch {
	case strings.EqualFold(got, secretPrefix):
		return fmt.Errorf("this is a DH-HMAC-CHAP secret, but a TLS key (%s:...) is needed; `%s` makes one", want, maker)
	case strings.EqualFold(got, tlsPrefix):
		return fmt.Errorf("this is a TLS key, but a DH-HMAC-CHAP secret (%s:...) is needed; `%s` makes one", want, maker)
	}
	return fmt.Errorf("the key does not start with %s:; `%s` makes one that does", want, maker)
}

// Line finds the one key in a file as an editor or a shell saved it: with a
// byte-order mark, UTF-16, any line ending, blank lines, comments or quotes.
func Line(text string) (string, error) {
	if strings.HasPrefix(text, "\xff\xfe") || strings.HasPrefix(text, "\xfe\xff") {
		text = strings.ReplaceAll(text[2:], "\x00", "") // keys are ASCII
	}
	text = strings.TrimPrefix(text, "\ufeff")
	var found string
	for line := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == '\n' || r == '\r' }) {
		line = strings.Trim(line, " \t\x00\"'")
		if line == "" || line[0] == '#' {
			continue
		}
		if found != "" {
			return "", errors.New("there is more than one line; give one key, on one line")
		}
		found = line
	}
	if found == "" {
		return "", errors.New("the key is empty")
	}
	return found, nil
}

func readFile[K any](path string, parseKey func(string) (*K, error)) (*K, error) {
	if upper := strings.ToUpper(path); strings.Contains(upper, ":") &&
		(strings.Contains(upper, secretPrefix) || strings.Contains(upper, "NVMETLSKEY-")) {
		return nil, errors.New("a key was given where a file name belongs; put the key in a file")
	}
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	var text bytes.Buffer
	if _, err := text.ReadFrom(io.LimitReader(f, maxFileBytes+1)); err != nil {
		return nil, err
	}
	if text.Len() > maxFileBytes {
		return nil, fmt.Errorf("%s: too large to be a key file", path)
	}
	key, err := parseKey(text.String())
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return key, nil
}
