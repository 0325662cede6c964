// Package keytext reads an AES-XTS key as people and key services store it. No error quotes any part of a key.
package keytext

import (
	"bytes"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"strings"
	"unicode"
	"unicode/utf8"
)

var (
	errForm = errors.New("want 32 or 64 bytes: raw, as 64 or 128 hexadecimal digits, or in base64 with its = padding")
	// Kubernetes puts base64 around a key that is text already, and the result can have a key's length.
	errTwice = errors.New("its base64 holds text, and not a key's bytes; decode it once with `base64 -d`")
)

// Pair returns the data key and the tweak key that content holds, in hexadecimal. Text is never taken as raw bytes:
// a typo must not become a valid key.
func Pair(content []byte) (key, key2 string, err error) {
	text := bytes.TrimPrefix(content, []byte("\ufeff"))
	if utf16, ok := bytes.CutPrefix(text, []byte("\xff\xfe")); ok {
		text = bytes.ReplaceAll(utf16, []byte{0}, nil)
	}
	both := content
	if utf8.Valid(text) && !bytes.ContainsFunc(text, func(r rune) bool { return unicode.IsControl(r) && !unicode.IsSpace(r) }) {
		if both, err = decode(string(text)); err != nil {
			return "", "", err
		}
		defer clear(both)
	}
	if len(both) != 32 && len(both) != 64 {
		return "", "", errForm
	}
	return hex.EncodeToString(both[:len(both)/2]), hex.EncodeToString(both[len(both)/2:]), nil
}

// Hex turns one key in base64 into hexadecimal, and returns any other text as it is.
func Hex(text string) string {
	if key, err := fromBase64(strings.Trim(text, "\ufeff \t\r\n")); err == nil {
		defer clear(key)
		return hex.EncodeToString(key)
	}
	return text
}

func decode(text string) ([]byte, error) {
	words := strings.Fields(text)
	if len(words) == 2 && len(words[0]) == len(words[1]) {
		words[0], words[1] = Hex(words[0]), Hex(words[1])
	}
	joined := strings.Join(words, "")
	if key, err := hex.DecodeString(joined); err == nil {
		return key, nil
	}
	return fromBase64(joined)
}

// fromBase64 insists on padding. Every size of key has some, so mistyped hexadecimal cannot pass for base64.
func fromBase64(text string) ([]byte, error) {
	key, err := base64.StdEncoding.Strict().DecodeString(text)
	switch {
	case err != nil || !strings.HasSuffix(text, "="):
		return nil, errForm
	case len(bytes.Trim(key, "0123456789abcdefABCDEF \r\n")) == 0:
		return nil, errTwice
	}
	return key, nil
}
