package luks

import (
	"context"
	"crypto/pbkdf2"
	"crypto/rand"
	"crypto/sha1"
	"crypto/sha256"
	"crypto/sha512"
	"crypto/subtle"
	"fmt"
	"hash"
	"runtime"
	"runtime/debug"

	"golang.org/x/crypto/argon2"
)

const (
	pbkdf2Name = "pbkdf2"
	sha256Name = "sha256"

	minIterations = 1000
	maxIterations = 50_000_000
	maxMemoryKiB  = 1 << 20  // the most that cryptsetup chooses by itself
	maxWorkKiB    = 64 << 20 // memory times passes
	maxLanes      = 16
)

var hashes = map[string]func() hash.Hash{"sha1": sha1.New, sha256Name: sha256.New, "sha384": sha512.New384, "sha512": sha512.New}

// Cost says how slow a new keyslot's key derivation is.
type Cost int

const (
	// Guessable is Argon2id with 64 MiB and four passes, for a passphrase that a person chose.
	Guessable Cost = iota
	// Random is 1000 rounds of PBKDF2, for a passphrase that cannot be guessed.
	Random
)

func (c Cost) kdf() kdf {
	if c == Random {
		return kdf{Type: pbkdf2Name, Hash: sha256Name, Iterations: minIterations}
	}
	return kdf{Type: "argon2id", Passes: 4, MemoryKiB: 64 << 10, Lanes: 1}
}

type kdf struct {
	Type       string `json:"type"`
	Hash       string `json:"hash,omitempty"`
	Iterations int    `json:"iterations,omitempty"`
	Passes     uint32 `json:"time,omitempty"`
	MemoryKiB  uint32 `json:"memory,omitempty"`
	Lanes      uint8  `json:"cpus,omitempty"`
	Salt       []byte `json:"salt"`
}

func (k kdf) check() error {
	switch k.Type {
	case pbkdf2Name:
		if hashes[k.Hash] == nil || k.Iterations < 1 || k.Iterations > maxIterations {
			return fmt.Errorf("PBKDF2 needs a known hash and at most %d iterations", maxIterations)
		}
	case "argon2i", "argon2id":
		if k.Passes < 1 || k.Lanes < 1 || k.Lanes > maxLanes || k.MemoryKiB < 8*uint32(k.Lanes) || k.MemoryKiB > maxMemoryKiB ||
			uint64(k.Passes)*uint64(max(k.MemoryKiB, 1024)) > maxWorkKiB {
			return fmt.Errorf("its Argon2 may use at most 1 GiB, %d lanes and 64 GiB in all passes; `cryptsetup luksConvertKey` can lower them", maxLanes)
		}
	default:
		return fmt.Errorf("the key derivation %.20q is unknown", k.Type)
	}
	return nil
}

// slowTurn lets one slow derivation run at a time in the process, which bounds their memory and their CPUs.
var slowTurn = make(chan struct{}, 1)

// derive returns when ctx ends, but the work cannot be stopped, and keeps its turn until it is done.
func (k kdf) derive(ctx context.Context, secret []byte, size int) ([]byte, error) {
	const quickIterations = 20_000
	text := string(secret) // The caller may wipe its own.
	if k.Type == pbkdf2Name && k.Iterations <= quickIterations {
		return pbkdf2.Key(hashes[k.Hash], text, k.Salt, k.Iterations, size)
	}
	if limit := debug.SetMemoryLimit(-1); k.Type != pbkdf2Name && int64(k.MemoryKiB)<<10 > limit/2 {
		return nil, unsupported("a keyslot needs %d MiB, which is over half of this process's memory limit", k.MemoryKiB>>10)
	}
	select {
	case slowTurn <- struct{}{}:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	var key []byte
	done := make(chan error, 1)
	go func() {
		defer func() { <-slowTurn }()
		var err error
		key, err = k.deriveSlowly(text, size)
		done <- err
	}()
	select {
	case err := <-done:
		return key, err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (k kdf) deriveSlowly(secret string, size int) ([]byte, error) {
	if k.Type == pbkdf2Name {
		return pbkdf2.Key(hashes[k.Hash], secret, k.Salt, k.Iterations, size)
	}
	if k.Lanes > 1 { // Each lane is a goroutine, which must not take a poller's place in Go's scheduler.
		defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(runtime.GOMAXPROCS(0) + int(k.Lanes)))
	}
	defer debug.FreeOSMemory() // before the next one allocates
	if k.Type == "argon2i" {
		return argon2.Key([]byte(secret), k.Salt, k.Passes, k.MemoryKiB, k.Lanes, uint32(size)), nil
	}
	return argon2.IDKey([]byte(secret), k.Salt, k.Passes, k.MemoryKiB, k.Lanes, uint32(size)), nil
}

// digest tells the right key from a wrong one.
type digest struct {
	Keyslots []string `json:"keyslots"`
	Segments []string `json:"segments"`
	kdf
	Digest []byte `json:"digest"`
}

func newDigest(ctx context.Context, key []byte) (d digest, err error) {
	d = digest{Keyslots: []string{}, Segments: []string{}, kdf: Random.kdf()}
	d.Salt = randomBytes(32)
	d.Digest, err = d.derive(ctx, key, sha256.Size)
	return d, err
}

func (d digest) matches(ctx context.Context, key []byte) (bool, error) {
	sum, err := d.derive(ctx, key, len(d.Digest))
	return subtle.ConstantTimeCompare(sum, d.Digest) == 1, err
}

func randomBytes(count int) []byte {
	data := make([]byte, count)
	rand.Read(data)
	return data
}
