package luks

import (
	"bytes"
	"context"
	"errors"
	"strings"
	"testing"
	"time"
)

// memory is a volume of 17 MiB that holds only its first bytes.
type memory struct {
	data       [2 << 20]byte
	writesLeft int // if positive, the write that takes it to zero is torn, and fails
}

var errTorn = errors.New("torn")

func (*memory) Size() uint64 { return 17 << 20 }

func (m *memory) Read(_ context.Context, offset uint64, data []byte) error {
	clear(data)
	copy(data, m.data[min(offset, uint64(len(m.data))):])
	return nil
}

func (m *memory) Write(_ context.Context, offset uint64, data []byte) error {
	if m.writesLeft--; m.writesLeft == 0 {
		copy(m.data[offset:], data[:512])
		return errTorn
	}
	copy(m.data[offset:], data)
	return nil
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Errorf("got %v, want %v", err, want)
	}
}

var first, second = []byte("first"), []byte("second\n")

func formatted(t testing.TB) (*memory, *Header, Keys) {
	t.Helper()
	m := new(memory)
	h, keys, err := Format(t.Context(), m, first, 4096, Random)
	must(t, err)
	return m, h, keys
}

func rekeying(t testing.TB) (*memory, *Header, Keys) {
	t.Helper()
	m, h, keys := formatted(t)
	keys.Next = NewKey()
	begin, err := h.PrepareRekey(t.Context(), keys, [][]byte{first}, false, 512)
	must(t, err)
	must(t, errors.Join(begin(t.Context()), h.Advance(t.Context(), 8192),
		h.Protect(t.Context(), Progress{8192, 4096}, h.Checksummer()(make([]byte, 4096)))))
	return m, h, keys
}

func unlock(t *testing.T, m *memory, passphrase []byte) ([]byte, error) {
	t.Helper()
	h, err := Read(t.Context(), m)
	must(t, err)
	keys, err := h.Unlock(t.Context(), passphrase)
	return keys.Key, err
}

func TestPassphrases(t *testing.T) {
	ctx := t.Context()
	m, h, keys := formatted(t)
	_, err := unlock(t, m, second)
	wantError(t, err, ErrPassphrase)
	wantError(t, h.AddPassphrase(ctx, second, second, Random), ErrPassphrase)
	wantError(t, h.RemovePassphrase(ctx, first), ErrRefused)
	must(t, errors.Join(h.AddPassphrase(ctx, first, second, Random), h.AddPassphrase(ctx, first, second, Random)))
	if len(h.meta.Keyslots) != 2 {
		t.Errorf("a repeated addition left %d keyslots", len(h.meta.Keyslots))
	}
	oldHeader := bytes.Clone(m.data[:2*minCopyBytes])
	must(t, h.RemovePassphrase(ctx, first))
	if key, err := unlock(t, m, second); !bytes.Equal(key, keys.Key) {
		t.Errorf("the added passphrase gave another key: %v", err)
	}
	copy(m.data[:], oldHeader)
	_, err = unlock(t, m, first)
	wantError(t, err, ErrPassphrase)
}

func TestFormatRefusesAnyTraceOfAHeader(t *testing.T) {
	m, _, _ := formatted(t)
	clear(m.data[:minCopyBytes])
	luks1 := new(memory)
	copy(luks1.data[:], "LUKS\xba\xbe\x00\x01")
	for _, m := range []*memory{m, luks1} {
		_, _, err := Format(t.Context(), m, first, 512, Random)
		wantError(t, err, ErrHasHeader)
	}
	_, err := Read(t.Context(), new(memory))
	wantError(t, err, ErrNoHeader)
}

func TestTwoTornCommitsLeaveAHeader(t *testing.T) {
	for tear := range 4 {
		m, h, keys := formatted(t)
		for _, copyIndex := range []int{tear & 1, tear >> 1} {
			m.writesLeft = 1 + copyIndex
			h.meta.Config.Flags = append(h.meta.Config.Flags, "allow-discards")
			wantError(t, h.commit(t.Context()), errTorn)
			var err error
			h, err = Read(t.Context(), m)
			must(t, err)
		}
		if key, err := unlock(t, m, first); !bytes.Equal(key, keys.Key) {
			t.Errorf("tear %d: %v", tear, err)
		}
	}
}

func TestRefusesWhatIsNotUnderstood(t *testing.T) {
	_, h, _ := rekeying(t)
	text, err := h.encode(0)
	must(t, err)
	const slotKDF = `"kdf":{"type":"pbkdf2","hash":"sha256","iterations":1000`
	for _, change := range [][2]string{
		{cipherName, "cipher_null-ecb"}, {`"crypt"`, `"linear"`}, {rekeyRequirement, "opal"}, {"forward", "backward"},
		{`"mode":"reencrypt"`, `"mode":"decrypt"`}, {`"checksum"`, `"none"`}, {`"16777216"`, `"4096"`}, {`"32768"`, `"0"`},
		{`"290816"`, `"36864"`}, {`"258048"`, `"18446744073709547520"`}, {`"stripes":4000`, `"stripes":400000`},
		{`"size":"8192"`, `"size":"4096"`}, {`"sector_size":4096`, `"sector_size":0`}, {`"iterations":1000`, `"iterations":4000000000`},
		{slotKDF, `"kdf":{"type":"argon2id","time":4,"memory":4194304,"cpus":4`},
		{slotKDF, `"kdf":{"type":"argon2id","time":4000,"memory":1048576,"cpus":4`},
		{`"iv_tweak":"0"`, `"iv_tweak":"0","integrity":{}`},
	} {
		changed := &Header{storage: h.storage, binary: h.binary}
		if err := changed.parse([]byte(strings.ReplaceAll(string(text), change[0], change[1]))); !errors.Is(err, ErrUnsupported) {
			t.Errorf("with %s: %v", change[1], err)
		}
	}
}

func TestRekeyIsAuthenticated(t *testing.T) {
	_, h, keys := rekeying(t)
	must(t, h.CheckRekey(t.Context(), keys))
	wantError(t, h.CheckRekey(t.Context(), Keys{Key: keys.Key, Next: NewKey()}), ErrUnsupported)
	slot := h.meta.Keyslots[h.rekey.slot]
	slot.Area.Hash = "sha1"
	h.meta.Keyslots[h.rekey.slot] = slot
	_, err := h.Unlock(t.Context(), first)
	wantError(t, err, ErrUnsupported)
}

func TestRekeyDropsNoPassphraseUnasked(t *testing.T) {
	_, h, keys := formatted(t)
	must(t, h.AddPassphrase(t.Context(), first, second, Random))
	keys.Next = NewKey()
	_, err := h.PrepareRekey(t.Context(), keys, [][]byte{first, first}, false, 512)
	wantError(t, err, ErrRefused)
}

func TestSlowDerivationsTakeTurns(t *testing.T) {
	slowTurn <- struct{}{}
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	small := kdf{Type: "argon2id", Passes: 1, MemoryKiB: 32, Lanes: 2}
	_, err := small.derive(ctx, first, 64)
	wantError(t, err, context.DeadlineExceeded)
	<-slowTurn
	_, err = small.derive(t.Context(), first, 64)
	must(t, err)
}

// FuzzMetadata wants no panic, and that what is accepted can be used and written back.
func FuzzMetadata(f *testing.F) {
	_, plain, _ := formatted(f)
	m, hot, _ := rekeying(f)
	for _, h := range []*Header{plain, hot} {
		text, err := h.encode(0)
		must(f, err)
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		h := &Header{storage: m, binary: hot.binary}
		if h.parse(text) != nil {
			return
		}
		if p, ok := h.Rekeying(); ok && p.Hot > 0 {
			must(t, h.Restore(t.Context(), 0, make([]byte, 512), make([]byte, 512)))
		}
		_, _ = h.firstGap(alignment)
		if text, err := h.encode(0); err == nil {
			must(t, (&Header{storage: m, binary: hot.binary}).parse(text))
		}
	})
}

func FuzzBinaryHeader(f *testing.F) {
	m, _, _ := formatted(f)
	f.Add(bytes.Clone(m.data[:512]))
	f.Fuzz(func(t *testing.T, start []byte) {
		copy(m.data[:minCopyBytes], start)
		if _, err := Read(t.Context(), m); err != nil {
			t.Errorf("the second copy is whole, but: %v", err)
		}
	})
}
