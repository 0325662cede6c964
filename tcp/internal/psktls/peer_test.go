package psktls

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"testing"
	"time"

	"github.com/npid-project/npid/nvme/auth"
)

var testKeys = map[auth.Hash]string{
	auth.SHA256: "NVMeTLSkey-1:01:VRLbtnN9AQb2WXW3c9+wEf/DRLz0QuLdbYvEhwtdWwNf9LrZ:",
	auth.SHA384: "NVMeTLSkey-1:02:VRLbtnN9AQb2WXW3c9+wEf/DRLz0QuLdbYvEhwtdWwP/w0S89ELi3W2LxIcLXVsDn8kXZQ==:",
}

func testPSK(hash auth.Hash, labels auth.Labels) *auth.PSK {
	return must(auth.TLS{Key: must(auth.ParseTLSKey(testKeys[hash])), Labels: labels}.PSK("nqn.host", "nqn.subsystem"))
}

func randomBytes(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}

func dial(t *testing.T, address string) net.Conn {
	t.Helper()
	conn := must(net.Dial("tcp", address))
	t.Cleanup(func() { conn.Close() })
	if err := conn.SetDeadline(time.Now().Add(time.Minute)); err != nil {
		t.Fatal(err)
	}
	return conn
}

// dialGo shakes hands with an echo server from crypto/tls. That knows a
// pre-shared key only as a session to resume, which differs from an external
// key in nothing but the binder's label.
func dialGo(t *testing.T, ours, theirs *auth.PSK, curve tls.CurveID) (*Conn, error) {
	var state builder
	state.AddUint16(tls13)
	state.AddUint8(1) // a server's session
	state.AddUint16(suites[theirs.Hash].id)
	state.AddUint64(uint64(time.Now().Unix()))
	state.AddUint8LengthPrefixed(func(b *builder) { b.AddBytes(theirs.Key()) })
	state.AddBytes(make([]byte, 3+1+1+3+3)) // no extras, flags or certificates
	session := must(tls.ParseSessionState(state.BytesOrPanic()))

	listener := must(tls.Listen("tcp", "127.0.0.1:0", &tls.Config{
		CurvePreferences: []tls.CurveID{curve},
		UnwrapSession:    func([]byte, tls.ConnectionState) (*tls.SessionState, error) { return session, nil },
		GetCertificate:   func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return nil, errors.New("none") },
	}))
	t.Cleanup(func() { listener.Close() })
	go func() {
		if conn, err := listener.Accept(); err == nil {
			_, _ = io.Copy(conn, conn)
			conn.Close()
		}
	}()
	return client(t.Context(), dial(t, listener.Addr().String()), ours, "res binder")
}

func echo(t *testing.T, conn *Conn, size int) {
	t.Helper()
	want, got := randomBytes(size), make([]byte, size)
	written := make(chan error)
	go func() {
		_, err := conn.Write(want)
		written <- err
	}()
	_, err := io.ReadFull(conn, got)
	if err = errors.Join(err, <-written); err != nil || !bytes.Equal(got, want) {
		t.Fatalf("echo of %d bytes: equal %t, error %v", size, bytes.Equal(got, want), err)
	}
}

// Any curve but X25519 takes a HelloRetryRequest. The server also sends a ticket.
func TestAgainstCryptoTLS(t *testing.T) {
	for hash := range testKeys {
		for _, curve := range []tls.CurveID{tls.X25519, tls.CurveP256, tls.CurveP384} {
			t.Run(hash.String()+"/"+curve.String(), func(t *testing.T) {
				psk := testPSK(hash, auth.RFC8446)
				conn, err := dialGo(t, psk, psk, curve)
				if err != nil {
					t.Fatal(err)
				}
				for _, size := range []int{1, maxPlaintext, maxPlaintext + 1, 300_000} {
					echo(t, conn, size)
				}
			})
		}
	}
}

func TestKeysAreUpdatedBeforeTheyWearOut(t *testing.T) {
	psk := testPSK(auth.SHA256, auth.RFC8446)
	conn := must(dialGo(t, psk, psk, tls.X25519))
	first := conn.stream.out.secret
	conn.stream.out.usedBytes = maxBytesPerKey - 1
	echo(t, conn, 100)
	echo(t, conn, 100)
	if out := &conn.stream.out; bytes.Equal(out.secret, first) || out.sequence != 1 {
		t.Errorf("the key was not replaced; sequence %d", out.sequence)
	}
}

func TestServerUpdatesItsKeys(t *testing.T) {
	psk := testPSK(auth.SHA384, auth.RFC8446)
	conn := must(dialGo(t, psk, psk, tls.X25519))
	first := conn.stream.in.secret
	conn.stream.queue(handshakeContent, newMessage(keyUpdate, []byte{1})) // asks it to
	conn.stream.out.update()
	echo(t, conn, 100)
	if bytes.Equal(conn.stream.in.secret, first) {
		t.Error("the key was not replaced")
	}
}

func TestWrongKeyIsARefusal(t *testing.T) {
	_, err := dialGo(t, testPSK(auth.SHA256, auth.Legacy), testPSK(auth.SHA256, auth.RFC8446), tls.X25519)
	if !errors.Is(err, ErrRefused) {
		t.Errorf("got %v", err)
	}
}

func TestDetachedStreamCarriesOn(t *testing.T) {
	psk := testPSK(auth.SHA256, auth.RFC8446)
	conn := must(dialGo(t, psk, psk, tls.X25519))
	must(conn.Write([]byte("ab")))
	must(conn.Read(make([]byte, 1)))
	stream := conn.Detach()
	if _, err := conn.Write([]byte("x")); !errors.Is(err, net.ErrClosed) || !stream.Buffered() {
		t.Fatalf("write after Detach: %v; buffered %t", err, stream.Buffered())
	}
	must(stream.Writev([][]byte{[]byte("c")}, conn.Conn.Write))
	got := make([]byte, 2)
	for n := 0; n < len(got); {
		n += must(stream.Read(got[n:], conn.Conn.Read))
	}
	if string(got) != "bc" {
		t.Errorf("got %q", got)
	}
}

func TestContextEndsAStalledHandshake(t *testing.T) {
	ours, theirs := net.Pipe()
	defer theirs.Close()
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		_, _ = theirs.Read(make([]byte, 1))
		cancel()
	}()
	if _, err := Client(ctx, ours, testPSK(auth.SHA256, auth.RFC8446)); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}
