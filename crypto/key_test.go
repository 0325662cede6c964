package crypto_test

import (
	"encoding/json"
	"fmt"
	"testing"

	"github.com/npid-project/npid/crypto"
)

func mustKey(t *testing.T, key, key2 []byte) *crypto.Key {
	t.Helper()
	k, err := crypto.NewKey(key, key2)
	if err != nil {
		t.Fatal(err)
	}
	return k
}

func TestNewKeyRefusesBadPairs(t *testing.T) {
	for name, pair := range map[string][2][]byte{
		"equal halves":    {counting(0, 32), counting(0, 32)},
		"AES-192":         {counting(0, 24), counting(24, 24)},
		"unequal lengths": {counting(0, 16), counting(16, 32)},
		"no key2":         {counting(0, 16), nil},
	} {
		if _, err := crypto.NewKey(pair[0], pair[1]); err == nil {
			t.Errorf("accepted %s", name)
		}
	}
}

func TestCheckValueCoversEveryByteAndTheOrder(t *testing.T) {
	key, key2 := counting(0, 32), counting(32, 32) // The first byte is zero.
	check := mustKey(t, key, key2).CheckValue()
	if want := "ef934ec4b37bb2a552023a69c9c1bbd1"; check != want { // from openssl dgst -mac HMAC
		t.Errorf("check value is %s, want %s", check, want)
	}
	if mustKey(t, key2, key).CheckValue() == check {
		t.Error("swapping the keys left the check value the same")
	}
	key2[31]++
	if mustKey(t, key, key2).CheckValue() == check {
		t.Error("changing the last byte left the check value the same")
	}
}

func TestKeyPrintsNothingSecret(t *testing.T) {
	key := mustKey(t, counting(0, 16), counting(16, 16))
	for _, verb := range []string{"%v", "%+v", "%#v", "%s", "%x", "%d"} {
		if got := fmt.Sprintf(verb, key); got != "AES-128-XTS key (redacted)" {
			t.Errorf("%s prints %q", verb, got)
		}
	}
	if text, err := json.Marshal([]any{key}); err != nil || string(text) != "[{}]" {
		t.Errorf("JSON is %s (%v)", text, err)
	}
}
