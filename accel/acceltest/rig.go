package acceltest

import (
	"crypto/aes"
	"math/rand/v2"
	"testing"
	"time"

	oracle "golang.org/x/crypto/xts"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/accel/xts"
	"github.com/npid-project/npid/internal/compressed"
)

// rig plays a poller that sleeps whenever it can, so a driver that forgets to wake it fails.
type rig struct {
	*testing.T
	driver    accel.Driver
	channel   *accel.Channel
	source    *rand.ChaCha8
	random    *rand.Rand
	woken     chan struct{}
	patience  *time.Timer
	keys      []key
	codec     compressed.Codec
	callbacks int
}

type key struct {
	tested    *xts.Key
	reference *oracle.Cipher
}

func newRig(t *testing.T, driver accel.Driver, seed uint64) *rig {
	t.Helper()
	r := &rig{T: t, driver: driver, woken: make(chan struct{}, 1), patience: time.NewTimer(2 * time.Minute)}
	r.source = rand.NewChaCha8([32]byte{byte(seed)})
	r.random = rand.New(r.source)
	r.keys = []key{r.newKey(16), r.newKey(32), r.newKey(32)}
	var err error
	r.channel, err = accel.NewChannel(driver, accel.MaxBufferBytes, func() {
		select {
		case r.woken <- struct{}{}:
		default:
		}
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(r.channel.Close)
	return r
}

func (r *rig) newKey(size int) key {
	both := r.randomBytes(2 * size)
	tested, err := xts.NewKey(both[:size], both[size:])
	if err != nil {
		r.Fatal(err)
	}
	reference, err := oracle.NewCipher(aes.NewCipher, both)
	if err != nil {
		r.Fatal(err)
	}
	return key{tested, reference}
}

func (r *rig) randomBytes(size int) []byte {
	b := make([]byte, size)
	_, _ = r.source.Read(b) // It never fails.
	return b
}

func (r *rig) run(jobs ...*job) {
	r.Helper()
	r.start(jobs...)
	r.verify(jobs...)
}

func (r *rig) start(jobs ...*job) {
	for _, j := range jobs {
		j.appendUpperSteps(&j.sequence, r.channel)
		if j.checks {
			j.sequence.AppendCheckCRC32C(j.wantCRC)
		} else if j.digests {
			j.sequence.AppendCRC32C()
		}
		if j.reversed {
			j.sequence.Reverse()
		}
		j.sequence.Bind(j.buffer)
		r.finish(j)
	}
}

func (r *rig) finish(j *job) {
	if j.done == nil {
		j.done = func(err error) {
			j.complete, j.err = true, err
			r.callbacks++
			if j.then != nil {
				j.then()
			}
		}
	}
	j.complete = false
	j.sequence.Finish(j.done)
}

func (r *rig) await(jobs ...*job) {
	for _, j := range jobs {
		for !j.complete {
			select {
			case <-r.woken:
				r.channel.Poll()
			case <-r.patience.C:
				r.Fatalf("%+v: the driver never completed it, or never called wake", j.shape)
			}
		}
	}
}

func (r *rig) verify(jobs ...*job) {
	r.Helper()
	r.await(jobs...)
	for _, j := range jobs {
		switch {
		case j.err != nil:
			r.Errorf("%v failed: %v", j, j.err)
		case !j.memoryIsRight():
			r.Errorf("%v gave wrong data, or wrote where it must not", j)
		case j.digests && j.sequence.CRC32C() != j.wantCRC:
			r.Errorf("%v gave CRC-32C %#x, want %#x", j, j.sequence.CRC32C(), j.wantCRC)
		}
	}
}
