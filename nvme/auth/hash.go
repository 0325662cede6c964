package auth

import (
	"crypto/hmac"
	"crypto/sha256"
	"crypto/sha512"
	"fmt"
	"hash"
	"strings"
)

// Hash is a hash function of DH-HMAC-CHAP or TLS, numbered as in key strings and on the wire
// (NVMe 2.1, 8.3.4.5.2).
type Hash uint8

// The hash functions. In a key string, zero means that the key is used as it is.
const (
	noTransform Hash = iota
	SHA256
	SHA384
	SHA512
)

var hashes = [...]struct {
	name string
	new  func() hash.Hash
}{
	SHA256: {"sha256", sha256.New},
	SHA384: {"sha384", sha512.New384},
	SHA512: {"sha512", sha512.New},
}

// New starts a digest. h must be one of the named hashes.
func (h Hash) New() hash.Hash { return hashes[h].new() }

// Size is the length of a digest in bytes.
func (h Hash) Size() int { return h.New().Size() }

// MAC is the HMAC of the parts, joined.
func (h Hash) MAC(key []byte, parts ...[]byte) []byte {
	mac := hmac.New(h.New, key)
	for _, part := range parts {
		mac.Write(part)
	}
	return mac.Sum(nil)
}

func (h Hash) String() string {
	if h < SHA256 || h > SHA512 {
		return fmt.Sprintf("hash %d", uint8(h))
	}
	return hashes[h].name
}

// UnmarshalText accepts sha256, sha384 and sha512, also written as SHA-256.
func (h *Hash) UnmarshalText(text []byte) error {
	name := strings.ReplaceAll(strings.ToLower(string(text)), "-", "")
	for id := SHA256; id <= SHA512; id++ {
		if name == id.String() {
			*h = id
			return nil
		}
	}
	return fmt.Errorf("unknown hash %q: use sha256, sha384 or sha512", text)
}
