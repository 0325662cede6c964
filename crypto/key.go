package crypto

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"

	"github.com/npid-project/npid/accel/xts"
)

// Key is a volume's pair of AES keys. It never gives them back, and prints as its size alone.
type Key struct {
	expanded *xts.Key
	bits     int
	check    string
}

// NewKey takes raw bytes: key encrypts data and key2 tweaks. They have 16 or 32
// bytes each, and differ. The caller may wipe them afterwards.
func NewKey(key, key2 []byte) (*Key, error) {
	expanded, err := xts.NewKey(key, key2)
	if err != nil {
		return nil, err
	}
	both := slices.Concat(key, key2)
	defer clear(both)
	mac := hmac.New(sha256.New, both)
	mac.Write([]byte("npid key check value"))
	return &Key{expanded: expanded, bits: 8 * len(key), check: hex.EncodeToString(mac.Sum(nil)[:16])}, nil
}

// Bits is the size of each of the two keys: 128 or 256.
func (k *Key) Bits() int { return k.bits }

// CheckValue identifies the pair, in order, without revealing it. It is the same in every release.
// Compare it with a stored one, because decrypting with the wrong key raises no error.
func (k *Key) CheckValue() string { return k.check }

// String names the cipher.
func (k *Key) String() string { return fmt.Sprintf("AES-%d-XTS key (redacted)", k.bits) }

// Format prints String, whatever the verb.
func (k *Key) Format(f fmt.State, _ rune) { fmt.Fprint(f, k.String()) }
