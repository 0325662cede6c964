package auth

// seed ends the input of both HMACs that bind a key to NQNs.
const seed = "NVMe-over-Fabrics"

// Secret is a DH-HMAC-CHAP secret of a host or of a controller.
type Secret struct {
	material
	transform Hash
}

// ParseSecret reads a secret of the form "DHHC-1:01:<base64>:".
func ParseSecret(text string) (*Secret, error) {
	key, transform, err := parse(text, secretPrefix, "nvme gen-dhchap-key", 32, 48, 64)
	if err != nil {
		return nil, err
	}
	return &Secret{hold(key), transform}, nil
}

// ReadSecret reads a secret from a file.
func ReadSecret(path string) (*Secret, error) { return readFile(path, ParseSecret) }

// Key returns the HMAC key with which the secret's owner answers challenges.
// The transform's hash comes from the secret, never from the negotiation.
func (s *Secret) Key(ownerNQN string) []byte {
	if s.transform == noTransform {
		return s.bytes()
	}
	return s.transform.MAC(s.bytes(), []byte(ownerNQN), []byte(seed))
}
