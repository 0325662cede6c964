package keyservice

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"regexp"
	"strings"
)

const defaultField = "key"

// tokenForm finds a token that was typed where a file name belongs, which an error would then print.
var tokenForm = regexp.MustCompile(`(^|/)(hv)?[sb]\.[\w-]{24,}$`)

// fetchVault reads one field of a secret in a KV engine of either version.
func (s *Service) fetchVault(ctx context.Context, security *tls.Config, r ref) ([]byte, error) {
	token, err := os.ReadFile(s.TokenFile)
	if err != nil {
		return nil, fmt.Errorf("token_file: %w", err)
	}
	defer clear(token)
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, s.Address+"/v1/"+r.path, nil)
	if err != nil {
		return nil, err
	}
	request.Header.Set("X-Vault-Token", strings.Trim(string(token), "\ufeff \t\r\n"))
	request.Header.Set("X-Vault-Request", "true")
	if s.Namespace != "" {
		request.Header.Set("X-Vault-Namespace", s.Namespace)
	}
	// A bare transport uses no proxy and follows no redirect, either of which would take the token elsewhere.
	response, err := (&http.Transport{TLSClientConfig: security, DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrUnreachable, err)
	}
	defer response.Body.Close()
	if err := s.explainStatus(response.StatusCode); err != nil {
		return nil, err
	}
	body, err := io.ReadAll(io.LimitReader(response.Body, maxReplyBytes))
	defer clear(body)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrUnreachable, err)
	}
	return secretField(body, cmp.Or(r.field, defaultField))
}

func (s *Service) explainStatus(code int) error {
	switch {
	case code == http.StatusOK:
		return nil
	case code == http.StatusNotFound:
		return fmt.Errorf("%w (in version 2 of the KV engine, a path is MOUNT/data/NAME)", ErrNotFound)
	case code == http.StatusUnauthorized || code == http.StatusForbidden:
		return fmt.Errorf("%w the token in %s: it has expired, or its policy does not allow this path", ErrRefused, s.TokenFile)
	case code == http.StatusServiceUnavailable:
		return fmt.Errorf("%w: it is sealed, or has no active node", ErrUnreachable)
	case code/100 == 3:
		return fmt.Errorf("%w: it answers with a redirect, which npid does not follow; give the active node's address", ErrUnreachable)
	case code/100 == 5 || code == http.StatusTooManyRequests || code == http.StatusPreconditionFailed:
		return fmt.Errorf("%w: HTTP status %d", ErrUnreachable, code)
	}
	return fmt.Errorf("%w the request: HTTP status %d", ErrRefused, code)
}

func secretField(body []byte, field string) ([]byte, error) {
	var reply struct{ Data map[string]any }
	if json.Unmarshal(body, &reply) != nil { // Its error would quote the reply.
		return nil, fmt.Errorf("%w: its reply is not a secret in JSON of at most %d bytes", ErrUnreachable, maxReplyBytes)
	}
	fields := reply.Data
	if versioned, ok := fields["data"].(map[string]any); ok && fields["metadata"] != nil {
		fields = versioned
	}
	value, _ := fields[field].(string)
	if value == "" {
		return nil, fmt.Errorf("%w: the secret has no text in its field %q", ErrNotFound, field)
	}
	return []byte(value), nil
}
