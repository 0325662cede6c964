package auth

import (
	"bytes"
	"encoding/base64"
	"encoding/binary"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// The NVMe/TCP specification's example key, and the same stretched to 48 bytes.
const (
	body32 = "VRLbtnN9AQb2WXW3c9+wEf/DRLz0QuLdbYvEhwtdWwNf9LrZ"
	body48 = "VRLbtnN9AQb2WXW3c9+wEf/DRLz0QuLdbYvEhwtdWwP/w0S89ELi3W2LxIcLXVsDn8kXZQ=="
	hex32  = "5512dbb6737d0106f65975b773dfb011ffc344bcf442e2dd6d8bc4870b5d5b03"
	tls256 = "NVMeTLSkey-1:01:" + body32 + ":"
	tls384 = "NVMeTLSkey-1:02:" + body48 + ":"
	host   = "nqn.psk-test-host"
	sub    = "nqn.psk-test-subsys"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func TestKeysAsPeopleSaveThem(t *testing.T) {
	utf16 := "\xff\xfe" + strings.Join(strings.Split(tls256+"\r\n", ""), "\x00") + "\x00"
	for name, text := range map[string]string{
		"plain": tls256, "newline": tls256 + "\n", "BOM and CRLF": "\ufeff" + tls256 + "\r\n",
		"UTF-16": utf16, "quoted": ` "` + tls256 + `" `, "comment": "# array 7\n\n" + tls256 + "\n\n",
		"no last colon": strings.TrimSuffix(tls256, ":"), "upper-case prefix": "NVMETLSKEY-1:01:" + body32 + ":",
	} {
		path := filepath.Join(t.TempDir(), "key")
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		if key, err := ReadTLSKey(path); err != nil || hex.EncodeToString(key.bytes()) != hex32 {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestErrorsExplainAndNeverQuote(t *testing.T) {
	for text, want := range map[string]string{
		"\n":                              "empty",
		body32:                            "nvme gen-tls-key",
		"DHHC-1:00:" + body32 + ":":       "this is a DH-HMAC-CHAP secret",
		"NVMeTLSkey-1:" + body32 + ":":    "must have the form",
		"NVMeTLSkey-1:" + body32 + ":01:": "second field",
		"NVMeTLSkey-1:02:" + body32:       "00 or 01",
		"NVMeTLSkey-1:01:" + body32[:40]:  "cut short",
		"NVMeTLSkey-1:01:!" + body32:      "not base64",
		"NVMeTLSkey-1:01:W" + body32[1:]:  "checksum",
		tls256 + "\n" + tls256:            "more than one line",
	} {
		_, err := ParseTLSKey(text)
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), body32[2:10]) {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
	if _, err := ReadTLSKey(tls256); err == nil || strings.Contains(err.Error(), body32[:8]) {
		t.Errorf("a key as a file name: %v", err)
	}
}

func TestKeysRedactThemselves(t *testing.T) {
	key := must(ParseTLSKey(tls256))
	secret := must(ParseSecret("DHHC-1:00:" + body32 + ":"))
	psk := must(TLS{Key: key, Identity: "given"}.PSK(host, sub))
	type hidden struct {
		key    TLSKey
		secret *Secret
	}
	raw := key.bytes()[:4]
	for _, value := range []any{key, *key, secret, psk, TLS{Key: key}, hidden{*key, secret}} {
		out := string(must(json.Marshal(value)))
		for _, verb := range []string{"%v", "%+v", "%#v", "%s", "%x", "%d", "%q"} {
			out += fmt.Sprintf(verb, value)
		}
		for _, leak := range []string{string(raw), hex32[:8], body32[:8], "85 18 219", "0x55, 0x12", `U\x12`} {
			if strings.Contains(out, leak) {
				t.Errorf("%T shows %q: %s", value, leak, out)
			}
		}
	}
}

// The digests are the ones that libnvme's tests expect.
func TestIdentitiesInBothLabelEncodings(t *testing.T) {
	for _, c := range []struct {
		key          string
		labels       Labels
		kind, digest string
	}{
		{tls256, RFC8446, "NVMe1R01", "iSbjiStwJ/1TrTvDlt2fjFmzvsytOJelidNnA+X5lEU="},
		{tls384, RFC8446, "NVMe1R02", "QhW2+Rp6RzHlNtCslyRxMnwJ11tKKhz8JCAQpQ+XUD8f9td1VeH5h53yz2wKJG1a"},
		{tls256, Legacy, "NVMe1R01", "66GuqV08TsAGII39teWUfwQwizjv06Jy8jOcX3NAAzM="},
		{tls384, Legacy, "NVMe1R02", "RsKmYJ3nAn1ApjjMloJFbAkLPivONDAX/xW327YBUsn2eGShXSjCZvBaOxscLqmz"},
	} {
		psk := must(TLS{Key: must(ParseTLSKey(c.key)), IdentityVersion: 1, Labels: c.labels}.PSK(host, sub))
		if want := strings.Join([]string{c.kind, host, sub, c.digest}, " "); psk.Identity != want {
			t.Errorf("%v: got %q, want %q", c.labels, psk.Identity, want)
		}
	}
}

// The keys are what libnvme 1.16 derives.
func TestDerivedKeys(t *testing.T) {
	for _, c := range []struct {
		key     string
		version int
		labels  Labels
		want    string
	}{
		{"NVMeTLSkey-1:00:" + body32, 0, RFC8446, "ec85300ba827726bd3bc4fc07f3a34aec5fe7c8ccac05fefc2f021c74e0df9ef"},
		{"NVMeTLSkey-1:00:" + body32, 0, Legacy, "e2b16189378b34adba9fec995ab479040cedec0bc7c6b47728ee4d8de6ff52ba"},
		{"NVMeTLSkey-1:00:" + body32, 1, RFC8446, "a45d08ee4639c7570729bb3e57e905e466a49a15ece5401af906830c4d3bdb0b"},
		{"NVMeTLSkey-1:00:" + body32, 1, Legacy, "d50f6d3dd79345b6e8217744524df5ac0dc66964ff70cc5fd18e1b9d57ce7fcf"},
		{tls256, 0, RFC8446, "05c6503551ad136e6ee32e6eeb3f6d500b69701d84ec71e328f65c7f51566f68"},
		{tls256, 0, Legacy, "09fb1983ac6d6d0353e7cae4f23daddd651c367fa347c59d9cf6936f5a83eafb"},
		{tls256, 1, RFC8446, "8fc3c0badfd4c0c66fa3ca33aadd0314f85536cc9bc47338b60f3e6e563786ca"},
		{tls256, 1, Legacy, "b9f5ab2a41ba6e72a23a12066302a2f775fa6c0942c8e0b18ca8ac07edf305e2"},
		{tls384, 0, RFC8446, "f42ba63824cdfe421914c582921f85b5b5b7e2d4df084caeedc9be20b212e8bb0fe8a23e9d59a1c8fc6449da4970a78d"},
		{tls384, 0, Legacy, "2ee4754186a625b28a3936ef4a40d839c3ad958b2e017562ee07e2501f172ce999dc9c29033ea7ee33f814f192c13f47"},
		{tls384, 1, RFC8446, "a2b2f943f479fc682555cec89857c80ed004ce92f32a973d5764155bb7e36b17a85368a0666d250afac9282dda2e62ca"},
		{tls384, 1, Legacy, "fcefe2e2a2e682b1447dcabf1ec268f78f08c63cd075753abcc8bda2c5c34d48d3014aa8d76ad80107e4f5c9f27e2149"},
	} {
		psk := must(TLS{Key: must(ParseTLSKey(c.key)), IdentityVersion: c.version, Labels: c.labels}.PSK(host, sub))
		if got := hex.EncodeToString(psk.Key()); got != c.want {
			t.Errorf("%.15s version %d %v: got %s", c.key, c.version, c.labels, got)
		}
		if want := fmt.Sprintf("NVMe0R0%d %s %s", len(psk.Key())/16-1, host, sub); c.version == 0 && psk.Identity != want {
			t.Errorf("identity %q, want %q", psk.Identity, want)
		}
	}
}

func TestOnlyLegacyLabelsUseALongKeyWithSHA256(t *testing.T) {
	for labels, want := range map[Labels]Hash{RFC8446: SHA384, Legacy: SHA256} {
		for _, identity := range []string{"", "NVMe1R02 a b c"} {
			psk := must(TLS{Key: must(ParseTLSKey(tls384)), Labels: labels, Identity: identity}.PSK(host, sub))
			if psk.Hash != want || len(psk.Key()) != 48 {
				t.Errorf("%v, identity %q: a key of %d bytes with %v", labels, identity, len(psk.Key()), psk.Hash)
			}
		}
	}
}

func TestAGivenIdentityTurnsDerivationOff(t *testing.T) {
	psk := must(TLS{Key: must(ParseTLSKey(tls256)), Identity: "NVMe1R01 a b c"}.PSK(host, sub))
	if psk.Identity != "NVMe1R01 a b c" || hex.EncodeToString(psk.Key()) != hex32 || psk.Hash != SHA256 {
		t.Errorf("got %q, %v", psk.Identity, psk.Hash)
	}
}

func TestExportedKeyNeedsItsIdentity(t *testing.T) {
	key := must(ParseTLSKey("NVMeTLSkey-0:01:" + body32 + ":"))
	if psk := must(TLS{Key: key, Identity: "NVMe0R01 a b"}.PSK(host, sub)); hex.EncodeToString(psk.Key()) != hex32 {
		t.Error("the key changed")
	}
	if err := (TLS{Key: key}).Validate(); err == nil {
		t.Error("a derived key would be derived again")
	}
}

func TestBadTLSSettings(t *testing.T) {
	key := must(ParseTLSKey(tls256))
	for _, bad := range []TLS{{}, {Key: key, IdentityVersion: 2}, {Key: key, Identity: "NVMe0R01 a b " + tls256}} {
		if _, err := bad.PSK(host, sub); err == nil {
			t.Errorf("%+v was accepted", bad)
		}
	}
	long := strings.Repeat("n", 223)
	if _, err := (TLS{Key: key}).PSK(long, long); err == nil {
		t.Error("a context of over 255 bytes was accepted")
	}
	must(TLS{Key: key, IdentityVersion: 1}.PSK(long, long))
}

// The key is what libnvme 1.16 gives.
func TestSecretTransform(t *testing.T) {
	for text, want := range map[string]string{
		"DHHC-1:00:" + body32 + ":": hex32,
		"DHHC-1:01:" + body32:       "f74591f9f693bb9e88ae6ef0061aaa169806b534bdc0fab82b388e378b242e0a",
		"DHHC-1:02:" + body48:       "39b486929acaa67733f10af48b562e3066ad3242e2ff0ef7e6568bc4cde3f125d2585ad3fd185d20f5d70803b9d17f90",
	} {
		if got := hex.EncodeToString(must(ParseSecret(text)).hmacKey(host)); got != want {
			t.Errorf("%.9s: got %s", text, got)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add(tls256)
	f.Add("\ufeff" + tls384 + "\r\n")
	f.Add("# x\nDHHC-1:03:" + body48 + ":")
	f.Fuzz(func(t *testing.T, text string) {
		if key, err := ParseTLSKey(text); err == nil {
			if psk := must(TLS{Key: key}.PSK(host, sub)); len(psk.Key()) != psk.Hash.Size() {
				t.Errorf("a %d-byte key for %v", len(psk.Key()), psk.Hash)
			}
		}
		if secret, err := ParseSecret(text); err == nil {
			raw := binary.LittleEndian.AppendUint32(secret.bytes(), crc32.ChecksumIEEE(secret.bytes()))
			again := must(ParseSecret(fmt.Sprintf("DHHC-1:%02d:%s:", secret.transform, base64.StdEncoding.EncodeToString(raw))))
			if !bytes.Equal(again.hmacKey(host), secret.hmacKey(host)) {
				t.Error("the secret changed in a round trip")
			}
		}
	})
}
