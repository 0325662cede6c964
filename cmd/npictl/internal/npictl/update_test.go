package npictl

import (
	"testing"

	"github.com/npid-project/npid/internal/daemon/daemontest"
)

func TestUpdateAndRescan(t *testing.T) {
	r := newRig(t)
	r.provision()
	second := r.target.Ports[1].Addr().String()
	r.await("volume list", 0, "2/2")
	r.expect("volume update $V1 --disable-path "+second+" --multipath round-robin", 0, "online", "1/2 paths live")
	r.expect("volume show $V1", 0, second+" disabled", "round-robin")
	r.expect("status", 0, second+" disabled")
	r.expect("volume update $V1 --enable-path "+second, 0, "2/2 paths live")
	r.expect("volume update $V1 --no-discovery --path "+second, 0, "1/1 paths live")

	r.write("secret", daemontest.HostSecret+"\r\n")
	r.expect("volume update $V1 --host-secret-file $DIR/secret", 0)
	r.expect("volume show $V1", 0, "none (a secret is set, but the target did not ask for authentication)")
	r.expect("volume update $V1 --tls-identity-version 0", 1, "tls.key")
	r.expect("volume update $V1 --clear-authentication", 0)
	r.expect("volume rescan $V1", 0, "8 MiB")

	r.expect("volume update $V1", 2, "say what to change")
	r.expect("volume update $V1 --path= --multipath failover", 2, "--path is empty")
	r.expect("volume update $V1 --host-secret-file=", 2, "is empty")
	r.expect("volume update $V1 --no-paths --path $TARGET", 2, "cannot go with")
	r.expect("volume update $V2 --multipath failover", 1, "not attached")
	r.expect("volume rescan $V2", 1, "not attached")
}
