package psktls

import (
	"crypto/ecdh"
	"crypto/rand"

	"github.com/npid-project/npid/internal/ffdhe"
)

// keyShare is the client's half of a key exchange.
type keyShare struct {
	group  uint16
	public []byte
	shared func(peer []byte) ([]byte, error)
}

// groups are offered in this order. Only the first gets a share unasked.
var groups = []struct {
	id    uint16
	curve ecdh.Curve
	field *ffdhe.Group
}{
	{id: 0x001d, curve: ecdh.X25519()},
	{id: 0x0017, curve: ecdh.P256()},
	{id: 0x0018, curve: ecdh.P384()},
	{id: 0x0101, field: ffdhe.Group3072},
	{id: 0x0102, field: ffdhe.Group4096},
}

// newKeyShare returns nil for a group that is not offered.
func newKeyShare(id uint16) *keyShare {
	for _, g := range groups {
		switch {
		case g.id != id:
		case g.field != nil:
			private := g.field.GenerateKey()
			return &keyShare{id, private.Public(), private.Shared}
		default:
			private := must(g.curve.GenerateKey(rand.Reader))
			return &keyShare{id, private.PublicKey().Bytes(), func(peer []byte) ([]byte, error) {
				public, err := g.curve.NewPublicKey(peer)
				if err != nil {
					return nil, err
				}
				return private.ECDH(public)
			}}
		}
	}
	return nil
}
