package ffdhe

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"math/big"
	"testing"
)

func primeOf(g *Group) *big.Int { return new(big.Int).SetBytes(g.prime().Nat().Bytes(g.prime())) }

func TestExchangeAgreesWithMathBig(t *testing.T) {
	for _, g := range []*Group{Group2048, Group3072, Group4096, Group6144, Group8192} {
		ours, theirs := g.GenerateKey(), new(big.Int).SetBytes(g.GenerateKey().exponent)
		shared, err := ours.Shared(new(big.Int).Exp(big.NewInt(2), theirs, primeOf(g)).Bytes())
		want := new(big.Int).Exp(new(big.Int).SetBytes(ours.Public()), theirs, primeOf(g))
		if err != nil || !bytes.Equal(shared, want.FillBytes(make([]byte, g.Size()))) {
			t.Errorf("ffdhe%d: the secrets differ (error %v)", g.bits, err)
		}
	}
}

// The digests are of the primes that `openssl genpkey -genparam -algorithm DH` gives.
func TestPrimes(t *testing.T) {
	for g, want := range map[*Group]string{
		Group2048: "9cd3b7f336872f46c09428d1bbc19877a4d440512cda8d1c1cf0cd6e33698966",
		Group3072: "0eaf67db3a839156d5013494a5318a772b5697d270d721f37f092efc69ea5a17",
		Group4096: "4648414224ac881b3d0dc59b466f96d06a558278776807797ecf1f66ff397b3e",
		Group6144: "227ac9066b3ddd9e193670cda2388fa884f65ba0cf98b742d1fe77a6687c79c7",
		Group8192: "770b14efaf6f049929c523113b3fa99a8d11dab1b18af3609590122075d19833",
	} {
		if got := fmt.Sprintf("%x", sha256.Sum256(primeOf(g).Bytes())); got != want {
			t.Errorf("ffdhe%d: %s", g.bits, got)
		}
	}
}

func TestValuesKeepLeadingZeroes(t *testing.T) {
	key := &PrivateKey{Group2048, []byte{3}}
	padded := func(n byte) []byte { return append(make([]byte, 255), n) }
	shared, err := key.Shared(padded(5))
	if err != nil || !bytes.Equal(key.Public(), padded(8)) || !bytes.Equal(shared, padded(125)) {
		t.Errorf("public %x, shared %x, error %v", key.Public(), shared, err)
	}
}

func TestWeakValuesAreRefused(t *testing.T) {
	p := primeOf(Group2048)
	for _, public := range [][]byte{nil, {0}, {1}, new(big.Int).Sub(p, big.NewInt(1)).Bytes(), p.Bytes(), append(make([]byte, 256), 2)} {
		if _, err := Group2048.GenerateKey().Shared(public); err == nil {
			t.Errorf("%x was accepted", public)
		}
	}
}
