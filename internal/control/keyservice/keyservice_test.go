package keyservice

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"
)

const token = "hvs.0123456789abcdefghijklmnopqrstuv"

func mockVault(t *testing.T, name string, handler http.HandlerFunc) Service {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	s := Service{Name: name, Type: "vault", Address: server.URL, Allow: []string{"/kv/npid/"}, Timeout: time.Minute, TokenFile: filepath.Join(t.TempDir(), "token")}
	if err := errors.Join(os.WriteFile(s.TokenFile, []byte(token+"\r\n"), 0o600), s.Check(os.ReadFile)); err != nil {
		t.Fatal(err)
	}
	return s
}

func TestOnlyAllowedPathsReachTheService(t *testing.T) {
	c := New([]Service{mockVault(t, "v", func(_ http.ResponseWriter, r *http.Request) { t.Errorf("asked for %s", r.URL) })}, "v:kv/npid/master#a")
	for want, refs := range map[error][]string{
		ErrNotAllowed: {"v:kv/other", "v:kv/npid2/a", "v:kv", "v:KV/npid/a", "v:kv/npid/master", "v:kv/npid/master#b"},
		ErrInvalid: {
			"", "v", "v:", "w:kv/npid/a", "v:kv/npid/../a", "v:kv/npid/./a", "v:kv/npid/%2e%2e/a", "v:kv/npid//a", "v:/kv/npid/a", "v:kv/npid/a/",
			`v:kv/npid/..\a`, "v:kv/npid/a?list=true", "v:kv/npid/..;/a", "v:kv/npid/a\n", "v:kv/npid/a b", "v:kv/npid/a#", "v:kv/npid/\uff0e\uff0e/a",
			"v:kv/npid/" + strings.Repeat("a", maxRefBytes),
		},
	} {
		for _, ref := range refs {
			if _, err := c.Fetch(t.Context(), ref); !errors.Is(err, want) {
				t.Errorf("%q: %v, want %v", ref, err, want)
			}
		}
	}
}

func TestRepliesOfVault(t *testing.T) {
	for _, c := range []struct {
		code int
		body string
		want error
	}{
		{200, `{"data":{"key":"hush"}}`, nil},
		{200, `{"data":{"data":{"key":"hush"},"metadata":{}}}`, nil},
		{200, `{"data":{"other":"hush"}}`, ErrNotFound},
		{200, `hush`, ErrUnreachable},
		{200, `{"data":{"key":"` + strings.Repeat("hush", maxReplyBytes) + `"}}`, ErrUnreachable},
		{307, `hush`, ErrUnreachable},
		{403, `{"errors":["` + token + `"]}`, ErrRefused},
		{404, `hush`, ErrNotFound},
		{503, `hush`, ErrUnreachable},
	} {
		s := mockVault(t, "v", func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path != "/v1/kv/npid/a" || r.Header.Get("X-Vault-Token") != token || r.Header.Get("X-Vault-Namespace") != "team" {
				t.Errorf("asked for %s with %v", r.URL, r.Header)
			}
			w.Header().Set("Location", "/v1/kv/other")
			w.WriteHeader(c.code)
			_, _ = io.WriteString(w, c.body)
		})
		s.Namespace = "team"
		got, err := New([]Service{s}).Fetch(t.Context(), "v:kv/npid/a")
		if !errors.Is(err, c.want) || err == nil && string(got) != "hush" {
			t.Errorf("%d %.40s: %q, %v", c.code, c.body, got, err)
		}
		if err != nil && (strings.Contains(err.Error(), "hush") || strings.Contains(err.Error(), token)) {
			t.Errorf("the error has a secret: %v", err)
		}
	}
}

func TestSlowServiceDelaysNoOther(t *testing.T) {
	arrived := make(chan struct{}, 2*maxFetches)
	c := New([]Service{
		mockVault(t, "slow", func(_ http.ResponseWriter, r *http.Request) { arrived <- struct{}{}; <-r.Context().Done() }),
		mockVault(t, "quick", func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, `{"data":{"key":"k"}}`) }),
	})
	ctx, cancel := context.WithCancel(t.Context())
	var waiting sync.WaitGroup
	for range 2 * maxFetches {
		waiting.Go(func() {
			if _, err := c.Fetch(ctx, "slow:kv/npid/a"); !errors.Is(err, ErrUnreachable) {
				t.Errorf("the slow service gave %v", err)
			}
		})
	}
	for range maxFetches {
		<-arrived
	}
	if _, err := c.Fetch(t.Context(), "quick:kv/npid/a"); err != nil || len(arrived) > 0 {
		t.Errorf("%v, with %d fetches past the limit", err, len(arrived))
	}
	cancel()
	waiting.Wait()
}

func TestBadSettingsAreNamed(t *testing.T) {
	for want, change := range map[string]func(*Service){
		"name:":        func(s *Service) { s.Name = "a:b" },
		"type:":        func(s *Service) { s.Type = "" },
		"allow:":       func(s *Service) { s.Allow = []string{"kv/*"} },
		"in the clear": func(s *Service) { s.Address = "http://192.0.2.1" },
		"want https":   func(s *Service) { s.Address = "https://user:word@192.0.2.1/v1" },
		"itself":       func(s *Service) { s.TokenFile = "/etc/npid/" + token },
		"ca_file:":     func(s *Service) { s.CAFile = os.DevNull },
		"cert_file:":   func(s *Service) { s.Type, s.Address = "KMIP", "192.0.2.1" },
	} {
		s := Service{Name: "v", Type: "openbao", Address: "https://192.0.2.1:8200/", TokenFile: "token"}
		change(&s)
		if err := s.Check(os.ReadFile); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), token) {
			t.Errorf("want %q, got %v", want, err)
		}
	}
}

func FuzzKMIPResponse(f *testing.F) {
	valid := structure(tagResponseMessage, structure(tagBatchItem, number(tagResultStatus, typeEnumeration, statusSuccess),
		structure(tagResponsePayload, structure(tagSymmetricKey, structure(tagKeyBlock, structure(tagKeyValue, item(tagKeyMaterial, typeBytes, []byte("key"))))))))
	f.Add(valid)
	f.Add(valid[:len(valid)-9])
	f.Fuzz(func(t *testing.T, response []byte) {
		object, _ := call(struct {
			io.Reader
			io.Writer
		}{bytes.NewReader(response), io.Discard}, operationGet, nil)
		material, _ := keyMaterial(object)
		if !bytes.Contains(response, material) || bytes.Equal(response, valid) && string(material) != "key" {
			t.Errorf("found %q", material)
		}
	})
}
