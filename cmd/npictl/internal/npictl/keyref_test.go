package npictl

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/npid-project/npid/internal/control/keyservice"
)

func TestKeyReferenceAndCheckValue(t *testing.T) {
	vault := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintf(w, `{"data":{"key":%q}}`, keyHex) }))
	t.Cleanup(vault.Close)
	r := newRig(t, func(r *rig) {
		r.config.Keys.Services = []keyservice.Service{{Name: "v", Type: "vault", Address: vault.URL, TokenFile: r.write("token", "t"), Allow: []string{"kv"}}}
	})
	r.provision()
	var first struct {
		KeyCheck string `json:"key_check"`
	}
	r.decode("volume show $V1", &first)
	const attach = "volume attach $V2 -d pf0vf1 --discovery $TARGET --key-ref v:kv/a "
	r.expect(attach+"--key-file $DIR/key", 2, "only one")
	r.expect(attach+"--key-check 00000000", 1, "does not match")
	r.expect(attach+"--key-check "+first.KeyCheck, 0, "AES-128-XTS")
	r.expect("volume show $V2", 0, "v:kv/a", first.KeyCheck, "key storage none")
}
