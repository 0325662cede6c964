//go:build system

package psktls

import (
	"bufio"
	"bytes"
	"encoding/asn1"
	"encoding/hex"
	"encoding/pem"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/npid-project/npid/nvme/auth"
)

// openSSL is an s_server that serves one connection.
type openSSL struct {
	address string
	stdin   io.Writer
	stdout  *bufio.Scanner
}

func startOpenSSL(t *testing.T, psk *auth.PSK, args ...string) *openSSL {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "openssl", append([]string{
		"s_server", "-accept", "127.0.0.1:0", "-naccept", "1", "-tls1_3", "-nocert", "-psk_identity", psk.Identity,
	}, append(keyArguments(t, psk), args...)...)...)
	s := &openSSL{stdin: must(cmd.StdinPipe()), stdout: bufio.NewScanner(must(cmd.StdoutPipe()))}
	cmd.Stderr = t.Output()
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = cmd.Wait() })
	s.address = strings.TrimPrefix(s.await(t, "ACCEPT "), "ACCEPT ")
	return s
}

// keyArguments gives a SHA-384 key as a session, since -psk implies SHA-256.
func keyArguments(t *testing.T, psk *auth.PSK) []string {
	if psk.Hash == auth.SHA256 {
		return []string{"-psk", hex.EncodeToString(psk.Key())}
	}
	der := must(asn1.Marshal(struct {
		Format, Version int
		Suite, ID, Key  []byte
	}{1, tls13, []byte{0x13, 0x02}, nil, psk.Key()}))
	path := filepath.Join(t.TempDir(), "session.pem")
	if err := os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: "SSL SESSION PARAMETERS", Bytes: der}), 0o600); err != nil {
		t.Fatal(err)
	}
	return []string{"-psk_session", path}
}

func (s *openSSL) await(t *testing.T, prefix string) string {
	t.Helper()
	for s.stdout.Scan() {
		if strings.HasPrefix(s.stdout.Text(), prefix) {
			return s.stdout.Text()
		}
	}
	t.Fatalf("openssl ended without printing %q", prefix)
	return ""
}

// converse sends a line each way.
func (s *openSSL) converse(t *testing.T, conn *Conn) {
	t.Helper()
	must(io.WriteString(conn, "from the client\n"))
	s.await(t, "from the client")
	const line = "from the server\n"
	must(io.WriteString(s.stdin, line))
	got := make([]byte, len(line))
	if _, err := io.ReadFull(conn, got); err != nil || string(got) != line {
		t.Fatalf("got %q, %v", got, err)
	}
}

func TestAgainstOpenSSL(t *testing.T) {
	for hash := range testKeys {
		for _, args := range []string{
			"-groups X25519", "-groups P-256", "-groups P-384", "-groups ffdhe3072", "-groups ffdhe4096",
			"-record_padding 512", "-num_tickets 5",
		} {
			t.Run(hash.String()+" "+args, func(t *testing.T) {
				psk := testPSK(hash, auth.RFC8446)
				server := startOpenSSL(t, psk, strings.Fields(args)...)
				conn, err := Client(t.Context(), dial(t, server.address), psk)
				if err != nil {
					t.Fatal(err)
				}
				server.converse(t, conn)
				conn.Close()
				server.await(t, "DONE") // a clean shutdown
			})
		}
	}
}

func TestOpenSSLAsksForAKeyUpdate(t *testing.T) {
	psk := testPSK(auth.SHA256, auth.RFC8446)
	server := startOpenSSL(t, psk)
	conn := must(Client(t.Context(), dial(t, server.address), psk))
	server.converse(t, conn)
	in, out := conn.stream.in.secret, conn.stream.out.secret

	must(io.WriteString(server.stdin, "K\n"))
	for bytes.Equal(conn.stream.in.secret, in) { // Read would wait for data
		if record := must(conn.stream.nextRecord()); record != nil {
			must(conn.stream.deliver(record, make([]byte, 1)))
		} else if err := conn.stream.fill(conn.Conn.Read); err != nil {
			t.Fatal(err)
		}
	}
	server.converse(t, conn)
	if bytes.Equal(conn.stream.out.secret, out) {
		t.Error("the client kept its key")
	}
}

func TestOpenSSLRefusesAWrongKey(t *testing.T) {
	server := startOpenSSL(t, testPSK(auth.SHA256, auth.Legacy))
	_, err := Client(t.Context(), dial(t, server.address), testPSK(auth.SHA256, auth.RFC8446))
	if !errors.Is(err, ErrRefused) {
		t.Errorf("got %v", err)
	}
}
