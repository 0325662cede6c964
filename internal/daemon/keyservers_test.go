//go:build system

package daemon_test

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/npid-project/npid/internal/control/keyservice"
	"github.com/npid-project/npid/internal/daemon/daemontest"
)

func unusedAddress(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer listener.Close()
	return listener.Addr().String()
}

// startServer returns once a program listens at address. It has dir for its home, and ends with the test.
func startServer(t *testing.T, dir, address, program string, arguments ...string) {
	t.Helper()
	log, err := os.Create(filepath.Join(dir, "output"))
	must(t, err)
	command := exec.Command(program, arguments...)
	command.Env, command.Stdout, command.Stderr = []string{"HOME=" + dir, "TMPDIR=" + dir}, log, log
	command.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if err := command.Start(); err != nil {
		t.Fatalf("%v; docs/internals/development.md says what make test-system needs", err)
	}
	t.Cleanup(func() {
		_ = syscall.Kill(-command.Process.Pid, syscall.SIGKILL)
		_ = command.Wait()
		log.Close()
		if output, _ := os.ReadFile(log.Name()); t.Failed() {
			t.Logf("%s said:\n%s", program, output)
		}
	})
	daemontest.Eventually(t, program+" listens", func() bool {
		conn, err := net.Dial("tcp", address)
		return err == nil && conn.Close() == nil
	})
}

func runTool(t *testing.T, input, program string, arguments ...string) string {
	t.Helper()
	command, complaints := exec.CommandContext(t.Context(), program, arguments...), new(strings.Builder)
	command.Stdin, command.Stderr = strings.NewReader(input), complaints
	output, err := command.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s", program, err, complaints)
	}
	return string(output)
}

// realVault is a Vault in its development mode, with TLS.
type realVault struct {
	*testing.T
	address, caFile string
	client          http.Client
}

func startVault(t *testing.T) *realVault {
	dir, address := t.TempDir(), unusedAddress(t)
	startServer(t, dir, address, "vault", "server", "-dev-tls", "-dev-tls-cert-dir="+dir, "-dev-listen-address="+address,
		"-dev-root-token-id=root", "-dev-no-store-token")
	daemontest.Eventually(t, "Vault is unsealed", func() bool {
		output, _ := os.ReadFile(filepath.Join(dir, "output"))
		return strings.Contains(string(output), "Root Token:")
	})
	v := &realVault{T: t, address: "https://" + address, caFile: filepath.Join(dir, "vault-ca.pem")}
	authority, err := os.ReadFile(v.caFile)
	must(t, err)
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(authority)
	v.client.Transport = &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}}
	return v
}

// post acts as the administrator, and returns the token in the reply, if any. A new engine refuses at first.
func (v *realVault) post(path, body string) (token string) {
	v.Helper()
	daemontest.Eventually(v, "Vault accepts "+path, func() bool {
		request, err := http.NewRequestWithContext(v.Context(), http.MethodPost, v.address+"/v1/"+path, strings.NewReader(body))
		must(v, err)
		request.Header.Set("X-Vault-Token", "root")
		response, err := v.client.Do(request)
		must(v, err)
		defer response.Body.Close()
		var reply struct{ Auth map[string]any }
		_ = json.NewDecoder(response.Body).Decode(&reply) // Most replies are empty.
		token, _ = reply.Auth["client_token"].(string)
		return response.StatusCode/100 == 2
	})
	return token
}

func TestKeysFromARealVault(t *testing.T) {
	t.Parallel()
	vault := startVault(t)
	putKey := func(name, key string) { vault.post("secret/data/"+name, fmt.Sprintf(`{"data":{"key":%q}}`, key)) }
	putKey("npid/disk", daemontest.Key+daemontest.Key2)
	putKey("master", strings.Repeat("ab", 32))
	vault.post("sys/mounts/old", `{"type":"kv"}`)
	vault.post("old/disk", `{"xts":"AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8="}`)
	vault.post("sys/policies/acl/npid", `{"policy":"path \"secret/data/*\" {capabilities=[\"read\"]}\npath \"old/disk\" {capabilities=[\"read\"]}"}`)
	newToken := func() string { return vault.post("auth/token/create", `{"policies":["npid"],"ttl":"1h"}`) }
	token := newToken()

	r := daemontest.New(t, 3)
	service := keyservice.Service{
		Name: "vault", Type: "vault", Address: vault.address, CAFile: vault.caFile, TokenFile: keyFile(t, token),
		Allow: []string{"secret/data/npid", "old"}, Timeout: daemontest.Patience,
	}
	stranger := service
	stranger.Name, stranger.CAFile = "stranger", ""
	r.Config.Keys.Services, r.Config.Keys.MasterKeyRef = []keyservice.Service{service, stranger}, "vault:secret/data/master"
	r.Start()
	wantRefusal(t, attach(t, r, withRef(r.Volume(0), "vault:secret/data/npid/none")), codes.NotFound, "no such key")
	wantRefusal(t, attach(t, r, withRef(r.Volume(0), "vault:old/other")), codes.PermissionDenied, "policy")
	wantRefusal(t, attach(t, r, withRef(r.Volume(0), "stranger:old/disk#xts")), codes.Unavailable, "certificate")
	must(t, attach(t, r, withRef(r.Volume(0), "vault:secret/data/npid/disk")))
	must(t, attach(t, r, withRef(r.Volume(1), "vault:old/disk#xts")))
	must(t, attach(t, r, r.Volume(2)))
	if fetched, given := volumeOf(t, r, 0).KeyCheck, volumeOf(t, r, 2).KeyCheck; fetched != given {
		t.Errorf("the fetched key has the check value %s, not %s", fetched, given)
	}

	putKey("npid/disk", daemontest.Key2+daemontest.Key)
	r.Restart()
	awaitOnline(t, r, 1)
	awaitOnline(t, r, 2)
	awaitProblem(t, r, "has changed at its service")
	vault.post("auth/token/revoke", fmt.Sprintf(`{"token":%q}`, token))
	awaitProblem(t, r, "it has expired")
	putKey("npid/disk", daemontest.Key+daemontest.Key2)
	must(t, os.WriteFile(service.TokenFile, []byte(newToken()), 0o600))
	awaitOnline(t, r, 0)

	vault.post("sys/seal", "")
	must(t, attach(t, r, withRef(r.Volume(0), "vault:secret/data/npid/disk")))
	detach(t, r, r.Volume(1))
	wantRefusal(t, attach(t, r, withRef(r.Volume(1), "vault:old/disk#xts")), codes.Unavailable, "sealed")
}

// provisionKMIP stores keys with PyKMIP's own client, and prints the identifier of the one that has no name.
const provisionKMIP = `
import sys
from kmip import enums
from kmip.pie import client, objects
port, ca, cert, key, secret = sys.argv[1:]
with client.ProxyKmipClient("127.0.0.1", int(port), cert, key, ca, ssl_version="PROTOCOL_TLS", config_file="/dev/null") as c:
    c.register(objects.SecretData(bytes.fromhex(secret), enums.SecretDataType.SEED, name="npid/disk"))
    for name in "master", "npid/twin", "npid/twin":
        c.create(enums.CryptographicAlgorithm.AES, 256, name=name)
    print(c.create(enums.CryptographicAlgorithm.AES, 256))
`

func TestKeysFromARealKMIPServer(t *testing.T) {
	t.Parallel()
	_, serverCert, serverKey := certificate(t, "server")
	_, cardCert, cardKey := certificate(t, "card")
	_, otherCert, otherKey := certificate(t, "other")
	dir, address := t.TempDir(), unusedAddress(t)
	_, port, _ := net.SplitHostPort(address)
	settings := keyFile(t, fmt.Sprintf("[server]\nhostname=127.0.0.1\nport=%s\ncertificate_path=%s\nkey_path=%s\nca_path=%s\n"+
		"auth_suite=TLS1.2\nenable_tls_client_auth=False\npolicy_path=%s\ndatabase_path=%s/keys.db",
		port, serverCert, serverKey, keyFile(t, runTool(t, "", "cat", cardCert, otherCert)), t.TempDir(), dir))
	startServer(t, dir, address, "pykmip-server", "-f", settings, "-l", filepath.Join(dir, "output"))
	id := strings.TrimSpace(runTool(t, provisionKMIP, "/usr/bin/python3", "-", port, serverCert, cardCert, cardKey, daemontest.Key+daemontest.Key2))

	r := daemontest.New(t, 3)
	service := keyservice.Service{
		Name: "hsm", Type: "kmip", Address: address, CAFile: serverCert, CertFile: cardCert, KeyFile: cardKey,
		Allow: []string{"npid", "id"}, Timeout: daemontest.Patience,
	}
	other := service
	other.Name, other.CertFile, other.KeyFile = "other", otherCert, otherKey
	r.Config.Keys.Services, r.Config.Keys.MasterKeyRef = []keyservice.Service{service, other}, "hsm:master"
	r.Start()
	wantRefusal(t, attach(t, r, withRef(r.Volume(0), "hsm:npid/none")), codes.NotFound, "no such key")
	wantRefusal(t, attach(t, r, withRef(r.Volume(0), "hsm:id/999")), codes.NotFound, "no such key")
	wantRefusal(t, attach(t, r, withRef(r.Volume(0), "hsm:npid/twin")), codes.NotFound, "2 objects")
	wantRefusal(t, attach(t, r, withRef(r.Volume(0), "other:id/"+id)), codes.PermissionDenied, "cert_file")
	must(t, attach(t, r, withRef(r.Volume(0), "hsm:npid/disk")))
	must(t, attach(t, r, withRef(r.Volume(1), "hsm:id/"+id)))
	must(t, attach(t, r, r.Volume(2)))
	r.Restart()
	for index := range 3 {
		awaitOnline(t, r, index)
	}
	if fetched, given, bits := volumeOf(t, r, 0).KeyCheck, volumeOf(t, r, 2).KeyCheck, volumeOf(t, r, 1).KeyBits; fetched != given || bits != 128 {
		t.Errorf("the secret has the check value %s, want %s; the AES-256 key gives %d bits, want 128", fetched, given, bits)
	}
}
