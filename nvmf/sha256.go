package nvmf

import (
	"crypto/sha256"
	"encoding"
	"hash"
	"math/rand/v2"
	"sync"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/nvme"
)

// A command has no room for a hash's state, and can move data only one way. So a host that goes on with a hash first
// loads the state, and then names it by a handle. It keeps its own copy, so losing ours costs only a retry.

// maxLoadedHashes is how many states a controller remembers.
const maxLoadedHashes = 64

// loadedHash holds up to 63 bytes of plaintext, and a handle can be guessed. So it serves one volume, until a reset.
type loadedHash struct {
	handle uint32
	volume [16]byte
	state  [nvme.SHA256StateBytes]byte
}

// loadedHashes is a ring, which all of a controller's queues share.
type loadedHashes struct {
	mu   sync.Mutex
	ring *[maxLoadedHashes]loadedHash
	next int
}

// find needs the lock.
func (l *loadedHashes) find(handle uint32) *loadedHash {
	for i := 0; l.ring != nil && i < len(l.ring); i++ {
		if l.ring[i].handle == handle {
			return &l.ring[i]
		}
	}
	return nil
}

func (l *loadedHashes) forget() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.ring = nil
}

// loadSHA256 picks handles at random, so that one from before a restart does not name another state.
func (r *Request) loadSHA256(ns *namespace) nvme.Status {
	if status := r.mapData(nvme.SHA256StateBytes, false); status != nvme.Success {
		return status
	}
	l := &r.queue.controller.hashes
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.ring == nil {
		l.ring = new([maxLoadedHashes]loadedHash)
	}
	loaded := &l.ring[l.next]
	loaded.handle = 0
	if err := r.Region.Read(loaded.state[:], 0); err != nil {
		return bdev.StatusOf(err)
	}
	handle := uint32(0)
	for l.find(handle) != nil { // Zero is taken too, by this entry.
		handle = rand.Uint32()
	}
	loaded.handle, loaded.volume, l.next, r.Result = handle, ns.id, (l.next+1)%maxLoadedHashes, uint64(handle)
	return nvme.Success
}

// resumableHash is what package sha256 returns. Its encoding, which Go keeps stable, is a tag and then the state.
type resumableHash interface {
	hash.Hash
	encoding.BinaryAppender
	encoding.BinaryUnmarshaler
}

// beginSHA256 starts from a loaded state, or afresh if handle is zero.
func (o *offload) beginSHA256(handle uint32) nvme.Status {
	if o.sha256 == nil {
		o.sha256, _ = sha256.New().(resumableHash)
	}
	o.sha256.Reset()
	if handle == 0 {
		return nvme.Success
	}
	l := &o.request.queue.controller.hashes
	l.mu.Lock()
	defer l.mu.Unlock()
	loaded := l.find(handle)
	if loaded == nil || loaded.volume != o.request.channel.namespace.id {
		return nvme.CommandSequenceError | nvme.DoNotRetry
	}
	encoded := o.encodeSHA256()
	copy(encoded[len(encoded)-nvme.SHA256StateBytes:], loaded.state[:])
	return bdev.StatusOf(o.sha256.UnmarshalBinary(encoded))
}

func (o *offload) saveSHA256() []byte {
	encoded := o.encodeSHA256()
	return encoded[len(encoded)-nvme.SHA256StateBytes:]
}

func (o *offload) encodeSHA256() []byte {
	encoded, _ := o.sha256.AppendBinary(o.scratch[:0]) // It never fails.
	return encoded
}
