package auth

import (
	"crypto/hkdf"
	"encoding/base64"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"strings"
)

// TLSKey is a configured TLS pre-shared key. Its length picks the cipher suite: 32 bytes for
// TLS_AES_128_GCM_SHA256 and 48 for TLS_AES_256_GCM_SHA384 (NVMe/TCP 1.0, 3.6.1.2). [Legacy] is the exception.
type TLSKey struct {
	material
	suite     Hash
	transform Hash
	derived   bool // its prefix shows that it is already derived
}

// ParseTLSKey reads a key of the form "NVMeTLSkey-1:01:<base64>:" (NVMe/TCP 1.0, 3.6.1.5).
func ParseTLSKey(text string) (*TLSKey, error) {
	line, err := Line(text)
	if err != nil {
		return nil, err
	}
	rest, derived := strings.CutPrefix(line, exportedPrefix)
	if derived {
		line = tlsPrefix + rest
	}
	key, transform, err := parseKey(line, tlsPrefix, "nvme gen-tls-key", 32, 48)
	if err != nil {
		return nil, err
	}
	suite := SHA256
	if len(key) == SHA384.Size() {
		suite = SHA384
	}
	if transform != noTransform && transform != suite {
		return nil, fmt.Errorf("the second field of a %d-byte TLS key must be 00 or %02d", len(key), uint8(suite))
	}
	return &TLSKey{newMaterial(key), suite, transform, derived}, nil
}

// ReadTLSKey reads a key from a file.
func ReadTLSKey(path string) (*TLSKey, error) { return readFile(path, ParseTLSKey) }

// Labels is an encoding of HKDF labels. Peers that use different ones derive different keys from the same
// configured key.
type Labels uint8

const (
	// RFC8446 is the specification's encoding, used by SPDK and by libnvme from 1.16.
	RFC8446 Labels = iota
	// Legacy is libnvme's encoding before 1.16: a little-endian output length,
	// and no length before the label or the context.
	//
	// It also selects TLS_AES_128_GCM_SHA256 for a key of either length. Targets with that libnvme run tlshd on
	// GnuTLS, which before 3.8.11 checks every pre-shared key's binder with SHA-256.
	Legacy
)

func (l Labels) String() string {
	if l == Legacy {
		return "legacy"
	}
	return "rfc8446"
}

// UnmarshalText accepts rfc8446 and legacy.
func (l *Labels) UnmarshalText(text []byte) error {
	for _, known := range []Labels{RFC8446, Legacy} {
		if strings.EqualFold(string(text), known.String()) {
			*l = known
			return nil
		}
	}
	return fmt.Errorf("unknown label encoding %q: use rfc8446 or legacy", text)
}

// derive is HKDF-Extract with no salt, then HKDF-Expand-Label.
func (l Labels) derive(h Hash, key []byte, label, context string) ([]byte, error) {
	label = "tls13 " + label
	var info []byte
	switch {
	case l == Legacy:
		info = binary.LittleEndian.AppendUint16(info, uint16(len(key)))
		info = append(info, label+context...)
	case len(context) > math.MaxUint8:
		return nil, errors.New("the NQNs are too long to derive a TLS key with identity version 0; use version 1 or shorter NQNs")
	default:
		info = binary.BigEndian.AppendUint16(info, uint16(len(key)))
		info = append(append(info, byte(len(label))), label...)
		info = append(append(info, byte(len(context))), context...)
	}
	return hkdf.Key(h.New, key, nil, string(info), len(key))
}

// TLS says how to get the pre-shared key for a target.
type TLS struct {
	Key *TLSKey
	// IdentityVersion is 0, the only one that SPDK knows, or 1, which adds a
	// digest of the key to the identity.
	IdentityVersion int
	Labels          Labels
	// Identity, if set, means that Key is already derived, as `nvme tls-key
	// --export` lists it. Both are then used as they are.
	Identity string
}

// Validate reports settings from which no key can be derived.
func (t TLS) Validate() error {
	switch {
	case t.Key == nil:
		return errors.New("TLS needs a key")
	case t.IdentityVersion != 0 && t.IdentityVersion != 1:
		return fmt.Errorf("the TLS identity version must be 0 or 1, not %d", t.IdentityVersion)
	case t.Key.derived && t.Identity == "":
		return errors.New("this TLS key was exported from a keyring and is already derived; give its identity too")
	case strings.Contains(t.Identity, "NVMeTLSkey-"):
		return errors.New("the TLS identity contains a key; give only the part before it")
	}
	return nil
}

// PSK is what a TLS handshake needs. Only the key is secret.
type PSK struct {
	material
	Identity string
	// Hash is the cipher suite's hash: SHA256 or SHA384.
	Hash Hash
}

// Key returns a copy of the key.
func (p *PSK) Key() []byte { return p.bytes() }

// PSK derives the key and identity for one host and subsystem (NVMe/TCP 1.0, 3.6.1.3).
func (t TLS) PSK(hostNQN, subNQN string) (*PSK, error) {
	if err := t.Validate(); err != nil {
		return nil, err
	}
	suite := t.Key.suite
	if t.Identity != "" {
		return &PSK{t.Key.material, t.Identity, t.handshakeHash()}, nil
	}
	retained, err := t.retained(hostNQN)
	if err != nil {
		return nil, err
	}
	identity := fmt.Sprintf("NVMe%dR%02d %s %s", t.IdentityVersion, uint8(suite), hostNQN, subNQN)
	context := identity
	if t.IdentityVersion == 1 {
		digest := base64.StdEncoding.EncodeToString(suite.MAC(retained, []byte(hostNQN+" "+subNQN+" "+hmacSuffix)))
		identity += " " + digest
		context = fmt.Sprintf("%02d %s", uint8(suite), digest)
	}
	key, err := t.Labels.derive(suite, retained, "nvme-tls-psk", context)
	if err != nil {
		return nil, err
	}
	return &PSK{newMaterial(key), identity, t.handshakeHash()}, nil
}

func (t TLS) handshakeHash() Hash {
	if t.Labels == Legacy {
		return SHA256
	}
	return t.Key.suite
}

// retained binds the configured key to one host, unless the key asks for no transform (NVMe/TCP 1.0, 3.6.1.3).
func (t TLS) retained(hostNQN string) ([]byte, error) {
	if t.Key.transform == noTransform {
		return t.Key.bytes(), nil
	}
	return t.Labels.derive(t.Key.transform, t.Key.bytes(), "HostNQN", hostNQN)
}
