package tcp

import (
	"context"
	"errors"
	"fmt"

	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvme/auth"
	"github.com/npid-project/npid/tcp/internal/psktls"
)

// secure runs the TLS handshake, if the options have a key (NVMe/TCP 1.0, 3.6.1).
func (bc *blockingConn) secure(o *Options) error {
	if o.TLS == nil {
		return nil
	}
	psk, err := o.TLS.PSK(o.HostNQN, o.SubNQN)
	if err != nil {
		return err
	}
	defer bc.failAfter("the TLS handshake", bc.timeout)()
	conn, err := psktls.Client(context.Background(), bc.raw, psk) // Failing the connection interrupts it.
	if errors.Is(err, psktls.ErrRefused) {
		err = fmt.Errorf("%w: %w", ErrAuthentication, err)
	}
	if err != nil {
		return bc.fail(err)
	}
	bc.conn = conn
	return nil
}

// authenticate runs DH-HMAC-CHAP on a queue whose Connect asked for it (NVMe 2.1, 6.1 to 6.3).
func (bc *blockingConn) authenticate(o *Options) error {
	if o.Auth == nil {
		return fmt.Errorf("%w: the target requires DH-HMAC-CHAP, and no host secret is set", ErrAuthentication)
	}
	step := func(name string, commandType uint8) func([]byte) error {
		return func(message []byte) error {
			command := fabrics(commandType)
			command.CDW10 = uint32(auth.SecurityProtocol)<<24 | 1<<16 | 1<<8 // SECP, SPSP1 and SPSP0
			command.CDW11 = uint32(len(message))
			_, err := bc.do(name, command, message)
			return err
		}
	}
	err := auth.Authenticate(*o.Auth, o.HostNQN, o.SubNQN,
		step("Authentication Send", nvme.FabricsAuthSend), step("Authentication Receive", nvme.FabricsAuthReceive))
	if errors.Is(err, auth.ErrFailed) || isRefusal(err) {
		return fmt.Errorf("%w: %w", ErrAuthentication, err)
	}
	return err
}

var errAuthenticateAgain = fmt.Errorf("%w: the target demands authentication again", ErrAuthentication)

// explainDemand names the cause if a command on an established queue failed with Authentication Required.
func explainDemand(err error) error {
	if hasStatus(err, nvme.AuthenticationRequired) {
		return errAuthenticateAgain
	}
	return err
}

// detach ends the blocking use of the connection, and returns its socket for a poller.
func (bc *blockingConn) detach() (Socket, error) {
	socket, err := detach(bc.raw)
	if conn, ok := bc.conn.(*psktls.Conn); ok && err == nil {
		socket = newTLSSocket(socket, conn.Detach())
	}
	return socket, err
}
