package keytext

import (
	"encoding/base64"
	"encoding/hex"
	"strings"
	"testing"
)

const keyHex = "000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f"

func encode(text string) string { return base64.StdEncoding.EncodeToString([]byte(text)) }

func TestKeyForms(t *testing.T) {
	for _, digits := range []string{keyHex, keyHex + strings.Repeat("fb", 32)} {
		bytes, _ := hex.DecodeString(digits)
		raw, half := string(bytes), len(bytes)
		for name, content := range map[string]string{
			"hex": digits, "raw": raw, "two lines": digits[:half] + "\n" + digits[half:] + "\n",
			"BOM, upper case, CRLF": "\ufeff" + strings.ToUpper(digits) + "\r\n",
			"UTF-16":                "\xff\xfe" + strings.Join(strings.Split(digits, ""), "\x00") + "\x00",
			"base64":                encode(raw) + "\n",
			"wrapped base64":        encode(raw)[:30] + "\r\n" + encode(raw)[30:],
			"base64 halves":         encode(raw[:half/2]) + "\n" + encode(raw[half/2:]),
		} {
			if key, key2, err := Pair([]byte(content)); err != nil || key != digits[:half] || key2 != digits[half:] {
				t.Errorf("%s: %s, %s, %v", name, key, key2, err)
			}
		}
	}
}

func TestDoubtfulKeysAreRefused(t *testing.T) {
	raw, _ := hex.DecodeString(keyHex)
	// Most of these are as long as a raw key, or would decode to that length.
	for _, bad := range []string{
		"", keyHex[:63] + "\n", "O" + keyHex[1:], keyHex[:32], keyHex + "zz", string(raw) + "\n", keyHex[:43],
		strings.TrimRight(encode(string(raw)), "="), encode(keyHex), encode(keyHex[:63] + "\n"), encode(string(raw[:16])),
	} {
		if _, _, err := Pair([]byte(bad)); err == nil {
			t.Errorf("%q was accepted", bad)
		}
	}
}

func FuzzPair(f *testing.F) {
	f.Add(keyHex + "\n")
	f.Add(encode(strings.Repeat("\x01", 64)))
	f.Fuzz(func(t *testing.T, text string) {
		if key, key2, err := Pair([]byte(text)); err == nil && (len(key) != len(key2) || len(key) != 32 && len(key) != 64) {
			t.Errorf("keys of %d and %d digits", len(key), len(key2))
		}
	})
}
