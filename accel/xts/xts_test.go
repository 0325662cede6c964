package xts

import (
	"bytes"
	"crypto/aes"
	"fmt"
	"hash/crc32"
	"math"
	"math/big"
	"math/rand/v2"
	"os"
	"runtime"
	"testing"
	"unsafe"

	oracle "golang.org/x/crypto/xts"
	"golang.org/x/sys/unix"

	"github.com/npid-project/npid/internal/faulttest"
)

var one = Tweak{Low: 1}

func randomBytes(r *rand.Rand, size int) []byte {
	b := make([]byte, size)
	for i := range b {
		b[i] = byte(r.Uint32())
	}
	return b
}

func (i implementation) key(both []byte) *Key {
	return &Key{i.expand(both[:len(both)/2], both[len(both)/2:])}
}

func eachImplementation(t *testing.T, test func(*testing.T, implementation, *rand.Rand)) {
	for _, i := range implementations {
		t.Run(i.name, func(t *testing.T) { test(t, i, rand.New(rand.NewPCG(1, 2))) })
	}
}

// eachMode calls test with each of key's three operations.
func eachMode(key *Key, test func(name string, run func(dst, src []byte, unitBytes int))) {
	test("encrypt", func(dst, src []byte, unitBytes int) { key.Encrypt(dst, src, unitBytes, one, one) })
	test("decrypt", func(dst, src []byte, unitBytes int) { key.Decrypt(dst, src, unitBytes, one, one) })
	test("encrypt+crc", func(dst, src []byte, unitBytes int) { key.EncryptCRC32C(dst, src, unitBytes, one, one, 0) })
}

// checkKey holds all three operations to want, in place and between buffers at any alignment.
func checkKey(t *testing.T, r *rand.Rand, key *Key, want, plain []byte, unitBytes int, first, step Tweak) {
	t.Helper()
	check := func(name string, want, src []byte, run func(dst, src []byte)) {
		t.Helper()
		src = append(make([]byte, r.IntN(64), 64+len(src)), src...)
		src = src[len(src)-len(want):]
		dst := make([]byte, 64+len(src))[r.IntN(64):][:len(src)]
		run(dst, src)
		run(src, src)
		if !bytes.Equal(dst, want) || !bytes.Equal(src, want) {
			t.Fatalf("%s of %d bytes in units of %d from %x by %x is wrong", name, len(src), unitBytes, first, step)
		}
	}
	check("encryption", want, plain, func(dst, src []byte) { key.Encrypt(dst, src, unitBytes, first, step) })
	check("decryption", plain, want, func(dst, src []byte) { key.Decrypt(dst, src, unitBytes, first, step) })
	check("digesting encryption", want, plain, func(dst, src []byte) {
		before := r.Uint32()
		if key.EncryptCRC32C(dst, src, unitBytes, first, step, before) != crc32.Update(before, castagnoli, want) {
			t.Fatalf("wrong CRC-32C of %d bytes in units of %d", len(src), unitBytes)
		}
	})
}

func TestKernelsEqualTheOracle(t *testing.T) {
	eachImplementation(t, func(t *testing.T, i implementation, r *rand.Rand) {
		for range 80 {
			both := randomBytes(r, 32<<r.IntN(2))
			reference, err := oracle.NewCipher(aes.NewCipher, both)
			if err != nil {
				t.Fatal(err)
			}
			unitBytes, units, sector := 512<<r.IntN(4), r.IntN(36), r.Uint64()>>(1+r.IntN(63))
			plain := randomBytes(r, units*unitBytes)
			want := make([]byte, len(plain))
			for u := range units {
				reference.Encrypt(want[u*unitBytes:], plain[u*unitBytes:][:unitBytes], sector+uint64(u))
			}
			checkKey(t, r, i.key(both), want, plain, unitBytes, Tweak{Low: sector}, one)
		}
	})
}

// The oracle takes only 64-bit tweaks.
func TestKernelsAgreeOnWideTweaks(t *testing.T) {
	eachImplementation(t, func(t *testing.T, i implementation, r *rand.Rand) {
		for _, step := range []Tweak{one, {High: 1}, {1, math.MaxUint64}, {r.Uint64(), r.Uint64()}} {
			both, plain := randomBytes(r, 64), randomBytes(r, 40*512)
			first := Tweak{math.MaxUint64 - r.Uint64N(40), r.Uint64()}
			reference, want := Key{newPortable(both[:32], both[32:])}, make([]byte, len(plain))
			for u := range 40 {
				reference.Encrypt(want[u*512:], plain[u*512:][:512], 512, first.Advance(step, uint64(u)), Tweak{})
			}
			checkKey(t, r, i.key(both), want, plain, 512, first, step)
		}
	})
}

func TestAdvanceIsArithmeticModulo2To128(t *testing.T) {
	r := rand.New(rand.NewPCG(3, 4))
	number := func(t Tweak) *big.Int {
		n := new(big.Int).SetUint64(t.High)
		return n.Add(n.Lsh(n, 64), new(big.Int).SetUint64(t.Low))
	}
	for range 200 {
		first, step, units := Tweak{r.Uint64(), r.Uint64()}, Tweak{r.Uint64(), r.Uint64()}, r.Uint64()
		want := new(big.Int).Mul(number(step), number(Tweak{Low: units}))
		want.And(want.Add(want, number(first)), number(Tweak{math.MaxUint64, math.MaxUint64}))
		if got := first.Advance(step, units); number(got).Cmp(want) != 0 {
			t.Fatalf("%x + %d * %x = %x, want %x", first, units, step, got, want)
		}
	}
}

func TestKernelsStayInBoundsAndSurviveFaults(t *testing.T) {
	page := os.Getpagesize()
	memory := faulttest.Map(t, 3*page)
	memory.Truncate(t, 2*page)
	if err := unix.Mprotect(memory.Bytes[:page], unix.PROT_NONE); err != nil {
		t.Fatal(err)
	}
	fenced, truncated, private := memory.Bytes[page:2*page], memory.Bytes[page:], make([]byte, 2*page)
	lost := uintptr(unsafe.Pointer(&memory.Bytes[2*page]))
	eachImplementation(t, func(t *testing.T, i implementation, r *rand.Rand) {
		eachMode(i.key(randomBytes(r, 64)), func(name string, run func(dst, src []byte, unitBytes int)) {
			if address := faulttest.Address(func() { run(fenced, fenced, 512) }); address != 0 {
				t.Errorf("%s strayed to %#x", name, address)
			}
			for _, pair := range [][2][]byte{{private, truncated}, {truncated, private}} {
				address := faulttest.Address(func() {
					defer runtime.GC() // It must be able to scan the frame that faulted.
					run(pair[0], pair[1], 4096)
				})
				if address-lost >= 256 {
					t.Errorf("%s faulted at %#x, want %#x", name, address, lost)
				}
			}
		})
	})
}

func TestKernelsDoNotAllocate(t *testing.T) {
	eachImplementation(t, func(t *testing.T, i implementation, r *rand.Rand) {
		data := make([]byte, 4096)
		eachMode(i.key(randomBytes(r, 64)), func(name string, run func(dst, src []byte, unitBytes int)) {
			if n := testing.AllocsPerRun(50, func() { run(data, data, 512) }); n != 0 {
				t.Errorf("%s allocates %v times", name, n)
			}
		})
	})
}

func TestBadSizesPanicBeforeAKernelRuns(t *testing.T) {
	key := implementations[0].key(make([]byte, 64))
	for _, c := range []struct{ dst, src, unit int }{{512, 512, 0}, {512, 512, 256}, {1536, 1536, 1536}, {768, 768, 512}, {512, 1024, 512}} {
		eachMode(key, func(name string, run func(dst, src []byte, unitBytes int)) {
			defer func() {
				if _, ours := recover().(string); !ours {
					t.Errorf("%s accepted %+v", name, c)
				}
			}()
			run(make([]byte, c.dst, 4096), make([]byte, c.src, 4096), c.unit)
		})
	}
}

func TestKeyPrintsNothingSecret(t *testing.T) {
	key := implementations[0].key(make([]byte, 64))
	if got := fmt.Sprintf("%#v %x", key, *key); got != "XTS key (redacted) XTS key (redacted)" {
		t.Errorf("a key prints as %q", got)
	}
}
