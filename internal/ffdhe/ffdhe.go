// Package ffdhe is ephemeral Diffie-Hellman in the finite-field groups of RFC 7919.
//
// Arithmetic on private keys runs in constant time. math/big only computes the primes, which are public.
package ffdhe

import (
	"crypto/rand"
	"errors"
	"math/big"
	"sync"

	"filippo.io/bigmod"
)

// exponentBytes exceeds the 400 bits that RFC 7919 asks for in its largest group.
const exponentBytes = 64

// Group is one of the groups below. All have the generator 2.
type Group struct {
	bits  uint
	prime func() *bigmod.Modulus
}

// The groups of RFC 7919, appendix A.
var (
	Group2048 = newGroup(2048, 560316)
	Group3072 = newGroup(3072, 2625351)
	Group4096 = newGroup(4096, 5736041)
	Group6144 = newGroup(6144, 15705020)
	Group8192 = newGroup(8192, 10965728)
)

// newGroup follows the RFC's definition, which is easier to check than pages of hex:
//
//	p = 2^b - 2^(b-64) + (floor(2^(b-130) * e) + offset) * 2^64 - 1
func newGroup(bits uint, offset int64) *Group {
	return &Group{bits, sync.OnceValue(func() *bigmod.Modulus {
		p := scaledE(bits - 130)
		p.Add(p, big.NewInt(offset)).Lsh(p, 64)
		p.Add(p, powerOfTwo(bits)).Sub(p, powerOfTwo(bits-64)).Sub(p, powerOfTwo(0))
		modulus, _ := bigmod.NewModulus(p.Bytes()) // It refuses only 0 and 1.
		return modulus
	})}
}

// scaledE is floor(2^bits * e), from the sum of 1/k!.
func scaledE(bits uint) *big.Int {
	const guardBits = 64
	sum, term := new(big.Int), powerOfTwo(bits+guardBits)
	for k := int64(1); term.Sign() > 0; k++ {
		sum.Add(sum, term)
		term.Quo(term, big.NewInt(k))
	}
	return sum.Rsh(sum, guardBits)
}

func powerOfTwo(n uint) *big.Int { return new(big.Int).Lsh(big.NewInt(1), n) }

// Size is the length in bytes of public values and shared secrets. Both keep
// their leading zeroes.
func (g *Group) Size() int { return int(g.bits / 8) }

// PrivateKey is one side of one exchange.
type PrivateKey struct {
	group    *Group
	exponent []byte // big-endian
}

// GenerateKey makes a random key.
func (g *Group) GenerateKey() *PrivateKey {
	exponent := make([]byte, exponentBytes)
	rand.Read(exponent)
	return &PrivateKey{g, exponent}
}

// Public returns the value to send to the peer.
func (k *PrivateKey) Public() []byte {
	return k.raise(bigmod.NewNat().SetUint(2).ExpandFor(k.group.prime()))
}

// Shared returns the secret shared with the owner of a public value.
func (k *PrivateKey) Shared(public []byte) ([]byte, error) {
	p := k.group.prime()
	y, err := bigmod.NewNat().SetBytes(public, p)
	// The prime is safe, so 1 and p-1 make up the only small subgroup.
	if err != nil || y.IsZero()|y.IsOne()|y.IsMinusOne(p) == 1 {
		return nil, errors.New("the Diffie-Hellman value is out of range")
	}
	return k.raise(y), nil
}

func (k *PrivateKey) raise(base *bigmod.Nat) []byte {
	p := k.group.prime()
	return bigmod.NewNat().Exp(base, k.exponent, p).Bytes(p)
}
