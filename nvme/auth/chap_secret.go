package auth

// hmacSuffix ends the input of the HMACs that bind a secret or a TLS key to NQNs.
const hmacSuffix = "NVMe-over-Fabrics"

// Secret is a DH-HMAC-CHAP secret of a host or of a controller.
type Secret struct {
	material
	transform Hash
}

// ParseSecret reads a secret of the form "DHHC-1:01:<base64>:" (NVMe 2.1, 8.3.4.5.8).
func ParseSecret(text string) (*Secret, error) {
	key, transform, err := parseKey(text, secretPrefix, "nvme gen-dhchap-key", 32, 48, 64)
	if err != nil {
		return nil, err
	}
	return &Secret{newMaterial(key), transform}, nil
}

// ReadSecret reads a secret from a file.
func ReadSecret(path string) (*Secret, error) { return readFile(path, ParseSecret) }

// hmacKey returns the key with which the secret's owner answers challenges (NVMe 2.1, 8.3.4.5.7). The secret names
// the hash that transforms it; the negotiated hash plays no part.
func (s *Secret) hmacKey(ownerNQN string) []byte {
	if s.transform == noTransform {
		return s.bytes()
	}
	return s.transform.MAC(s.bytes(), []byte(ownerNQN), []byte(hmacSuffix))
}
