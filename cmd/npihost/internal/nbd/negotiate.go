package nbd

import (
	"encoding/binary"
	"fmt"
	"io"
)

// maxOptionBytes has room for the longest name that the protocol allows, twice over.
const maxOptionBytes = 8192

// negotiate returns nil when transmission begins.
func (c *client) negotiate() error {
	greeting := be.AppendUint64(be.AppendUint64(nil, magicGreeting), magicOption)
	if err := c.send(be.AppendUint16(greeting, flagFixedNewstyle|flagNoZeroes)); err != nil {
		return err
	}
	var flags uint32
	if err := binary.Read(c.in, be, &flags); err != nil {
		return err
	}
	if flags&^(flagFixedNewstyle|flagNoZeroes) != 0 {
		return fmt.Errorf("%w: unknown client flags %#x", ErrProtocol, flags)
	}
	for {
		option, data, err := c.readOption()
		if err != nil {
			return err
		}
		if done, err := c.answerOption(option, data, flags); done || err != nil {
			return err
		}
	}
}

func (c *client) readOption() (option uint32, data []byte, err error) {
	var header optionHeader
	if err := binary.Read(c.in, be, &header); err != nil {
		return 0, nil, err
	}
	if header.Magic != magicOption || header.Length > maxOptionBytes {
		return 0, nil, fmt.Errorf("%w: option with magic %#x and %d bytes", ErrProtocol, header.Magic, header.Length)
	}
	data = make([]byte, header.Length)
	_, err = io.ReadFull(c.in, data)
	return header.Option, data, err
}

func (c *client) answerOption(option uint32, data []byte, clientFlags uint32) (done bool, err error) {
	ack := optionReply(option, replyAck, nil)
	switch option {
	case optExportName:
		answer := c.appendExport(nil)
		if clientFlags&flagNoZeroes == 0 {
			answer = append(answer, make([]byte, 124)...)
		}
		return true, c.send(answer)
	case optAbort:
		_ = c.send(ack) // The client need not stay for it.
		return true, io.EOF
	case optList:
		if len(data) == 0 {
			return false, c.send(optionReply(option, replyServer, make([]byte, 4)), ack) // the empty name
		}
	case optInfo, optGo:
		if validInfoRequest(data) {
			export := c.appendExport(be.AppendUint16(nil, infoExport))
			return option == optGo, c.send(optionReply(option, replyInfo, export), optionReply(option, replyInfo, c.blockSizes()), ack)
		}
	default:
		return false, c.send(optionReply(option, replyUnsupported, nil))
	}
	return false, c.send(optionReply(option, replyInvalid, nil))
}

// validInfoRequest checks for a counted name and then a counted list of 16-bit requests.
func validInfoRequest(data []byte) bool {
	if len(data) < 6 || be.Uint32(data) > uint32(len(data)-6) {
		return false
	}
	requests := data[4+be.Uint32(data):]
	return len(requests) == 2+2*int(be.Uint16(requests))
}

func optionReply(option, kind uint32, data []byte) []byte {
	wire := be.AppendUint32(be.AppendUint32(be.AppendUint64(nil, magicOptionReply), option), kind)
	return append(be.AppendUint32(wire, uint32(len(data))), data...)
}

func (s *Server) appendExport(wire []byte) []byte {
	flags := exportHasFlags | exportFlush | exportFUA | exportMultiConn
	if s.ReadOnly {
		flags |= exportReadOnly
	}
	if s.CanDeallocate && !s.ReadOnly {
		flags |= exportTrim
	}
	if s.CanWriteZeroes && !s.ReadOnly {
		flags |= exportWriteZeroes
	}
	return be.AppendUint16(be.AppendUint64(wire, uint64(s.Bytes)), flags)
}

func (s *Server) blockSizes() []byte {
	const minimum = 1
	wire := be.AppendUint32(be.AppendUint16(nil, infoBlockSize), minimum)
	return be.AppendUint32(be.AppendUint32(wire, uint32(s.BlockBytes)), maxPayloadBytes)
}
