package handover

import (
	"encoding/binary"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// An envelope is a datagram socket with one unread message, which carries a
// descriptor and its label. Descriptors are stored in envelopes because
// systemd silently drops a second copy of an open file, and QEMU sends the
// same one for each of its memory regions and devices. It also keeps names out
// of LISTEN_FDNAMES, which the kernel limits to 128 KiB.
//
// The message is a format byte, a little-endian 64-bit serial number and the name.
const (
	envelopeFormat = 1
	labelHeadBytes = 9
	maxNameBytes   = 255
)

// label says what an envelope holds. Of two with one name, the higher serial number is the newer.
type label struct {
	name   string
	serial uint64
}

func seal(l label, fd int) (envelope int, err error) {
	if l.name == "" || len(l.name) > maxNameBytes {
		return -1, fmt.Errorf("a name must have 1 to %d bytes", maxNameBytes)
	}
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return -1, err
	}
	defer unix.Close(pair[1])
	message := append(binary.LittleEndian.AppendUint64([]byte{envelopeFormat}, l.serial), l.name...)
	if err := unix.Sendmsg(pair[1], message, unix.UnixRights(fd), nil, 0); err != nil {
		_ = unix.Close(pair[0])
		return -1, err
	}
	return pair[0], nil
}

// unseal returns a duplicate of an envelope's descriptor, and leaves the envelope as it was.
func unseal(envelope int) (label, int, error) {
	message := make([]byte, labelHeadBytes+maxNameBytes)
	n, fds, err := Receive(envelope, message, unix.MSG_PEEK|unix.MSG_DONTWAIT)
	if err != nil {
		return label{}, -1, err
	}
	if len(fds) != 1 || n <= labelHeadBytes || message[0] != envelopeFormat {
		for _, fd := range fds {
			_ = unix.Close(fd)
		}
		return label{}, -1, errors.New("not in a format that this version knows")
	}
	return label{name: string(message[labelHeadBytes:n]), serial: binary.LittleEndian.Uint64(message[1:])}, fds[0], nil
}

// Receive reads one datagram from socket into message, with the descriptors that came with it.
func Receive(socket int, message []byte, flags int) (n int, fds []int, err error) {
	const maxFDs = 253 // the kernel's limit for one message
	control := make([]byte, unix.CmsgSpace(4*maxFDs))
	n, controlBytes, _, _, err := unix.Recvmsg(socket, message, control, flags|unix.MSG_CMSG_CLOEXEC)
	if err != nil {
		return 0, nil, err
	}
	controls, err := unix.ParseSocketControlMessage(control[:controlBytes])
	for i := range controls {
		if rights, err := unix.ParseUnixRights(&controls[i]); err == nil {
			fds = append(fds, rights...)
		}
	}
	return n, fds, err
}
