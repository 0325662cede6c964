package store

import (
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

// MasterKeyName is the file in the state folder that holds the master key when no other is given.
const MasterKeyName = "master.key"

const masterKeyBytes = 32

// Keys says where the master key is.
type Keys struct {
	// File holds it. If empty, it is in the state folder, and is made when missing.
	File string
	// PreviousFile holds an earlier one. What that key, or the one in the state
	// folder, has wrapped is wrapped again under the present one.
	PreviousFile string
	// AllowUnreadable opens the store even if no key fits some volume. Unseal then fails for it.
	AllowUnreadable bool
	// Held, if set, is the master key itself, from an [Image]. No file is read then.
	Held []byte
	// Fetched, if set, is the master key, and File then holds an earlier one. PreviousFetched is an earlier one too.
	Fetched, PreviousFetched Fetched
}

// Fetched is a master key from a key service, in any form that a file may have.
type Fetched struct {
	Ref     string
	Content []byte
}

// Secrets are a volume's keys, in their text forms.
type Secrets struct {
	Key              string `json:"key,omitempty"`
	Key2             string `json:"key2,omitempty"`
	HostSecret       string `json:"host_secret,omitempty"`
	ControllerSecret string `json:"controller_secret,omitempty"`
	TLSKey           string `json:"tls_key,omitempty"`

	// NextKey is both halves of the key that a rekey goes to.
	NextKey string `json:"next_key,omitempty"`
	// Destination is the Secrets of a move's destination, as JSON.
	Destination string `json:"destination,omitempty"`
	// Passphrase opens a LUKS2 header, and is never stored.
	Passphrase string `json:"-"`
}

// Format hides the secrets from every verb.
func (Secrets) Format(f fmt.State, _ rune) { fmt.Fprint(f, "[redacted]") }

// Seal wraps a volume's secrets, so that they open only for that id. With none, it returns nil.
func (s *Store) Seal(id string, secrets Secrets) []byte {
	if secrets.Passphrase = ""; secrets == (Secrets{}) {
		return nil
	}
	return s.master.seal(id, secrets)
}

// Unseal undoes Seal. Its error is ErrMasterKey.
func (s *Store) Unseal(id string, sealed []byte) (Secrets, error) {
	if len(sealed) == 0 {
		return Secrets{}, nil
	}
	return s.master.unseal(id, sealed)
}

type masterKey struct {
	aead cipher.AEAD
	raw  []byte
}

func (k *masterKey) seal(id string, secrets Secrets) []byte {
	plain, err := json.Marshal(secrets)
	if err != nil {
		panic(err)
	}
	defer clear(plain)
	return k.aead.Seal(nil, nil, plain, []byte(id))
}

func (k *masterKey) unseal(id string, sealed []byte) (secrets Secrets, err error) {
	if k == nil {
		return secrets, ErrMasterKey
	}
	plain, err := k.aead.Open(nil, nil, sealed, []byte(id))
	defer clear(plain)
	if err != nil || json.Unmarshal(plain, &secrets) != nil {
		return Secrets{}, ErrMasterKey
	}
	return secrets, nil
}

// resolve finds the master key, and moves records to it from earlier ones.
func (k Keys) resolve(dir string, records []sealedRecord) (master *masterKey, resealed []Change, err error) {
	master, moving, err := k.unseal(dir, records)
	if err != nil {
		return nil, nil, err
	}
	if master == nil {
		if master, err = makeMasterKey(filepath.Join(dir, MasterKeyName)); err != nil {
			return nil, nil, fmt.Errorf("make master key: %w", err)
		}
	}
	for v, secrets := range moving {
		*v.sealed = master.seal(v.id, secrets)
		resealed = append(resealed, v.put())
	}
	return master, resealed, nil
}

// unseal reads the master key, if there is one yet, and opens the records that are under earlier ones.
func (k Keys) unseal(dir string, records []sealedRecord) (master *masterKey, moving map[*sealedRecord]Secrets, err error) {
	if k.Held != nil {
		if master, err = newMasterKey(k.Held); err != nil {
			return nil, nil, err
		}
		if _, unreadable := unsealEarlier(records, master, nil); unreadable > 0 && !k.AllowUnreadable {
			return nil, nil, ErrMasterKey
		}
		return master, nil, nil
	}
	ownPath := filepath.Join(dir, MasterKeyName)
	own, err := readMasterKey(ownPath)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, nil, err
	}
	master, masterPath := own, ownPath
	if k.File != "" {
		masterPath = k.File
		if master, err = readMasterKey(k.File); err != nil {
			return nil, nil, err
		}
	}
	earlier := []*masterKey{own}
	if k.PreviousFile != "" {
		previous, err := readMasterKey(k.PreviousFile)
		if err != nil {
			return nil, nil, err
		}
		earlier = append(earlier, previous)
	}
	if k.PreviousFetched.Ref != "" {
		previous, err := decodeMasterKey(k.PreviousFetched.Ref, k.PreviousFetched.Content)
		if err != nil {
			return nil, nil, err
		}
		earlier = append(earlier, previous)
	}
	if k.Fetched.Ref != "" {
		earlier, masterPath = append(earlier, master), k.Fetched.Ref
		if master, err = decodeMasterKey(k.Fetched.Ref, k.Fetched.Content); err != nil {
			return nil, nil, err
		}
	}

	moving, unreadable := unsealEarlier(records, master, earlier)
	if unreadable > 0 && !k.AllowUnreadable {
		return nil, nil, fmt.Errorf("%w than %s (%d volumes); put that key back or name it in keys.previous_master_key_file or _ref, "+
			"or if it is lost set keys.lock_unreadable", ErrMasterKey, masterPath, unreadable)
	}
	return master, moving, nil
}

// unsealEarlier opens the records that master cannot, and counts those that no key can.
func unsealEarlier(records []sealedRecord, master *masterKey, earlier []*masterKey) (opened map[*sealedRecord]Secrets, unreadable int) {
	opened = map[*sealedRecord]Secrets{}
	for i := range records {
		v := &records[i]
		if _, err := master.unseal(v.id, *v.sealed); err == nil || len(*v.sealed) == 0 {
			continue
		}
		for _, key := range earlier {
			if secrets, err := key.unseal(v.id, *v.sealed); err == nil {
				opened[v] = secrets
			}
		}
		if _, ok := opened[v]; !ok {
			unreadable++
		}
	}
	return opened, unreadable
}

// CheckMasterKey reports why the file at path is not a master key.
func CheckMasterKey(path string) error {
	_, err := readMasterKey(path)
	return err
}

func readMasterKey(path string) (*masterKey, error) {
	content, err := os.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("master key: %w", err)
	}
	defer clear(content)
	return decodeMasterKey(path, content)
}

func decodeMasterKey(source string, content []byte) (*masterKey, error) {
	key := parseMasterKey(content)
	defer clear(key)
	if key == nil {
		return nil, fmt.Errorf("master key %s: want 32 bytes, raw or in hexadecimal or base64; make one with `openssl rand -hex 32`", source)
	}
	return newMasterKey(key)
}

func newMasterKey(key []byte) (*masterKey, error) {
	block, err := aes.NewCipher(key)
	if err != nil {
		return nil, err
	}
	aead, err := cipher.NewGCMWithRandomNonce(block)
	return &masterKey{aead, bytes.Clone(key)}, err
}

func parseMasterKey(content []byte) []byte {
	text := bytes.TrimSpace(bytes.TrimPrefix(content, []byte("\ufeff")))
	fromHex, hexErr := hex.AppendDecode(nil, text)
	fromBase64, base64Err := base64.StdEncoding.AppendDecode(nil, text)
	switch {
	case hexErr == nil && len(fromHex) == masterKeyBytes:
		return fromHex
	case base64Err == nil && len(fromBase64) == masterKeyBytes:
		return fromBase64
	case hexErr != nil && len(content) == masterKeyBytes: // 32 digits are half a key, not a raw one.
		return content
	}
	return nil
}

func makeMasterKey(path string) (*masterKey, error) {
	key := make([]byte, masterKeyBytes)
	defer clear(key)
	rand.Read(key)
	err := publish(path, func(draft string) error {
		file, err := os.OpenFile(draft, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
		if err != nil {
			return err
		}
		_, err = fmt.Fprintf(file, "%x\n", key)
		return errors.Join(err, file.Sync(), file.Close())
	})
	if err != nil {
		return nil, err
	}
	return readMasterKey(path)
}
