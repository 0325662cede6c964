package auth

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/npid-project/npid/internal/ffdhe"
)

// Group is a Diffie-Hellman group, numbered as on the wire (NVMe 2.1, 8.3.4.5.2). UnmarshalText sets one by its
// name.
type Group uint8

// The groups. With nullGroup there is no Diffie-Hellman exchange.
const (
	nullGroup Group = iota
	ffdhe2048
	ffdhe3072
	ffdhe4096
	ffdhe6144
	ffdhe8192
)

var (
	allHashes = []Hash{SHA256, SHA384, SHA512}
	allGroups = []Group{nullGroup, ffdhe2048, ffdhe3072, ffdhe4096, ffdhe6144, ffdhe8192}
	dhGroups  = map[Group]*ffdhe.Group{
		ffdhe2048: ffdhe.Group2048, ffdhe3072: ffdhe.Group3072, ffdhe4096: ffdhe.Group4096,
		ffdhe6144: ffdhe.Group6144, ffdhe8192: ffdhe.Group8192,
	}
)

func (g Group) String() string {
	if g == nullGroup {
		return "null"
	}
	if field := dhGroups[g]; field != nil {
		return fmt.Sprintf("ffdhe%d", 8*field.Size())
	}
	return fmt.Sprintf("group %d", uint8(g))
}

// UnmarshalText accepts null, ffdhe2048, ffdhe3072, ffdhe4096, ffdhe6144 and ffdhe8192. "none" also means null,
// because YAML reads a bare null as no value.
func (g *Group) UnmarshalText(text []byte) error {
	name := strings.ToLower(string(text))
	for _, known := range allGroups {
		if name == known.String() || known == nullGroup && name == "none" {
			*g = known
			return nil
		}
	}
	return fmt.Errorf("unknown DH group %q: use none or one of %v", text, allGroups[1:])
}

// CHAP is the DH-HMAC-CHAP settings for one target.
type CHAP struct {
	// HostSecret proves the host to the target.
	HostSecret *Secret
	// ControllerSecret, if set, is what the target must prove that it knows.
	ControllerSecret *Secret
	// Hashes and Groups limit what the target may pick. Empty means any.
	Hashes []Hash
	Groups []Group
}

// TwoWay reports whether authentication is bidirectional. If it is, the caller must refuse a target that does not
// ask for authentication at all.
func (c CHAP) TwoWay() bool { return c.ControllerSecret != nil }

// Validate reports settings that cannot work.
func (c CHAP) Validate() error {
	if c.HostSecret == nil {
		return errors.New("DH-HMAC-CHAP needs a host secret")
	}
	return errors.Join(checkList(c.Hashes, allHashes), checkList(c.Groups, allGroups))
}

func checkList[T comparable](list, known []T) error {
	for i, item := range list {
		if !slices.Contains(known, item) {
			return fmt.Errorf("%v is not one of %v", item, known)
		}
		if slices.Contains(list[:i], item) {
			return fmt.Errorf("%v is listed twice", item)
		}
	}
	return nil
}

func (c CHAP) withDefaults() CHAP {
	if len(c.Hashes) == 0 {
		c.Hashes = allHashes
	}
	if len(c.Groups) == 0 {
		c.Groups = allGroups
	}
	return c
}
