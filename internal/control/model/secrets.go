package model

import (
	"encoding/hex"
	"strings"

	"github.com/npid-project/npid/crypto"
	"github.com/npid-project/npid/crypto/luks"
	"github.com/npid-project/npid/internal/control/config"
	"github.com/npid-project/npid/internal/control/store"
	"github.com/npid-project/npid/internal/keytext"
	"github.com/npid-project/npid/nvme/auth"
	npidv1 "github.com/npid-project/npid/proto/npid/v1"
)

// credentials are a volume's secrets, ready for use.
type credentials struct {
	key        *crypto.Key // nil without encryption
	connection config.Connection

	luksKeys     luks.Keys
	unverified   bool           // they were stored, and no host has used them since
	beforeHeader *store.Secrets // in place of the keys, if all there is of them is a passphrase
}

// takeSecrets moves them out of spec, which is then safe to store and to show.
func takeSecrets(spec *npidv1.VolumeSpec) (s store.Secrets) {
	if e := spec.Encryption; e != nil {
		s.Key, s.Key2, e.Key = keytext.Hex(e.Key.GetKey()), keytext.Hex(e.Key.GetKey2()), nil
	}
	if l := spec.Encryption.GetLuks2(); l != nil {
		s.Passphrase, l.Passphrase = string(l.Passphrase), nil
	}
	if a := spec.Connection.Authentication; a != nil {
		s.HostSecret, s.ControllerSecret = a.HostSecret, a.ControllerSecret
		a.Reset()
	}
	if t := spec.Connection.Tls; t != nil {
		s.TLSKey, t.Key = t.Key, ""
	}
	return s
}

// parseSecrets fails unless it has every secret that spec calls for, so nothing falls back to plaintext.
func parseSecrets(spec *npidv1.VolumeSpec, secrets store.Secrets) (c credentials, err error) {
	if isLUKS(spec) && secrets.Key == "" && secrets.Passphrase != "" {
		c.beforeHeader = &secrets
	} else if spec.Encryption != nil {
		if c.key, err = parseKey(encryptionField+".key", secrets); isLUKS(spec) {
			c.luksKeys = luksKeys(secrets)
		}
	}
	if err == nil {
		c.connection, err = parseConnection(connectionField+".", spec.Connection, secrets)
	}
	return c, err
}

// parseConnection's errors name fields with the given prefix.
func parseConnection(prefix string, spec *npidv1.Connection, secrets store.Secrets) (c config.Connection, err error) {
	c = config.Connection{HeaderDigest: spec.HeaderDigest, DataDigest: spec.DataDigest, AllowDeclinedDigests: spec.AllowDeclinedDigests}
	if spec.Authentication != nil {
		c.Auth, err = parseAuth(prefix+"authentication", secrets)
	}
	if err == nil && spec.Tls != nil {
		c.TLS, err = parseTLS(prefix+"tls", spec.Tls, secrets.TLSKey)
	}
	return c, err
}

// CheckKey says what is wrong with a data key, for a face whose field has another name.
func CheckKey(field string, key *npidv1.Key) error {
	_, err := parseKey(field, store.Secrets{Key: keytext.Hex(key.Key), Key2: keytext.Hex(key.Key2)})
	return err
}

// parseKey's errors quote no part of the keys.
func parseKey(field string, secrets store.Secrets) (*crypto.Key, error) {
	var raw [2][]byte
	for i, name := range []string{"key", "key2"} {
		var err error
		raw[i], err = hex.DecodeString(strings.Trim([]string{secrets.Key, secrets.Key2}[i], "\ufeff \t\r\n"))
		defer clear(raw[i])
		if err != nil || len(raw[i]) != 16 && len(raw[i]) != 32 {
			return nil, Invalidf(field+"."+name, "want 32 or 64 hexadecimal digits, as text, or the same bytes in padded base64")
		}
	}
	key, err := crypto.NewKey(raw[0], raw[1])
	if err != nil {
		return nil, Invalidf(field, "%v", err)
	}
	return key, nil
}

func parseAuth(field string, secrets store.Secrets) (_ *config.Auth, err error) {
	chap := new(auth.CHAP)
	if chap.HostSecret, err = auth.ParseSecret(secrets.HostSecret); err != nil {
		return nil, Invalidf(field+".host_secret", "%v", err)
	}
	if secrets.ControllerSecret != "" {
		if chap.ControllerSecret, err = auth.ParseSecret(secrets.ControllerSecret); err != nil {
			return nil, Invalidf(field+".controller_secret", "%v", err)
		}
	}
	if err := chap.Validate(); err != nil {
		return nil, Invalidf(field, "%v", err)
	}
	return &config.Auth{Loaded: chap}, nil
}

func parseTLS(field string, spec *npidv1.Tls, key string) (_ *config.TLS, err error) {
	tls := &auth.TLS{IdentityVersion: int(spec.IdentityVersion), Identity: spec.Identity}
	if spec.LegacyLabels {
		tls.Labels = auth.Legacy
	}
	if tls.Key, err = auth.ParseTLSKey(key); err != nil {
		return nil, Invalidf(field+".key", "%v", err)
	}
	if err := tls.Validate(); err != nil {
		return nil, Invalidf(field, "%v", err)
	}
	return &config.TLS{Loaded: tls}, nil
}
