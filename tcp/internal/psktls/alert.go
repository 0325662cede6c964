package psktls

import (
	"errors"
	"fmt"
)

// ErrRefused is wrapped by errors that mean the two sides do not share a key.
var ErrRefused = errors.New("the target refused the TLS key")

const refusalAdvice = "check that it has the same key, identity version and label encoding"

type alert uint8

const (
	closeNotify          alert = 0
	unexpectedMessage    alert = 10
	badRecordMAC         alert = 20
	recordOverflow       alert = 22
	handshakeFailure     alert = 40
	illegalParameter     alert = 47
	decodeError          alert = 50
	decryptError         alert = 51
	protocolVersion      alert = 70
	internalError        alert = 80
	userCanceled         alert = 90
	missingExtension     alert = 109
	unsupportedExtension alert = 110
	unknownPSKIdentity   alert = 115
)

var alertNames = map[alert]string{
	unexpectedMessage: "unexpected message", badRecordMAC: "bad record MAC", recordOverflow: "record overflow",
	handshakeFailure: "handshake failure", illegalParameter: "illegal parameter", decodeError: "decode error",
	decryptError: "decrypt error", protocolVersion: "protocol version", internalError: "internal error",
	missingExtension: "missing extension", unsupportedExtension: "unsupported extension",
	unknownPSKIdentity: "unknown PSK identity",
}

// Error describes an alert from the server.
func (a alert) Error() string {
	if name, ok := alertNames[a]; ok {
		return "TLS alert from the target: " + name
	}
	return fmt.Sprintf("TLS alert %d from the target", uint8(a))
}

// violation is a fault of the server's, with the alert that answers it.
type violation struct {
	answer alert
	what   string
}

func (v *violation) Error() string { return "TLS: the target " + v.what }

var errDeclined = &violation{handshakeFailure, "went on without the pre-shared key"}
