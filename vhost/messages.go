package vhost

import (
	"errors"
	"fmt"
	"slices"
)

// handler serves one kind of request.
type handler struct {
	payloadBytes, fds int // at least
	// answers is set if the request has a reply of its own, in place of an acknowledgement.
	answers bool
	serve   func(*session, *message) (*reply, error)
}

func query(value func(*session) uint64) handler {
	return handler{answers: true, serve: func(s *session, _ *message) (*reply, error) { return number(value(s)), nil }}
}

func command(payloadBytes, fds int, do func(*session, *message) error) handler {
	return handler{payloadBytes: payloadBytes, fds: fds, serve: func(s *session, m *message) (*reply, error) { return nil, do(s, m) }}
}

var ignored = command(0, 0, func(*session, *message) error { return nil })

var handlers = map[uint32]handler{
	getFeatures:         query(func(s *session) uint64 { return s.record.offered }),
	getProtocolFeatures: query(func(*session) uint64 { return protocolFeatures }),
	getQueueNum:         query(func(s *session) uint64 { return uint64(len(s.rings)) }),
	getMaxMemSlots:      query(func(*session) uint64 { return maxRegions }),
	setFeatures:         command(8, 0, (*session).setFeatures),
	setProtocolFeatures: command(8, 0, (*session).setProtocolFeatures),
	setBackendReqFD:     command(0, 1, (*session).setBackendChannel),
	getConfig:           {payloadBytes: 12, answers: true, serve: (*session).getConfig},

	setMemTable:   command(8, 0, (*session).setMemoryTable),
	addMemReg:     command(8+regionBytes, 1, (*session).addRegion),
	remMemReg:     command(8+regionBytes, 0, (*session).removeRegion),
	setLogBase:    {payloadBytes: 16, fds: 1, answers: true, serve: (*session).setLog},
	getInflightFD: {payloadBytes: 20, answers: true, serve: (*session).getInflight},
	setInflightFD: command(20, 1, (*session).setInflight),

	setVringNum:    command(8, 0, (*session).setRingSize),
	setVringAddr:   command(40, 0, (*session).setRingAddresses),
	setVringBase:   command(8, 0, (*session).setRingBase),
	setVringEnable: command(8, 0, (*session).enableRing),
	setVringCall:   command(8, 0, (*session).setCall),
	setVringKick:   command(8, 1, (*session).startRing),
	getVringBase:   {payloadBytes: 8, answers: true, serve: (*session).stopRing},

	setOwner: ignored, resetOwner: ignored, setLogFD: ignored, setVringErr: ignored,
	setConfig: ignored, // No field is writable.
}

// handle returns what to answer, if anything. An error ends the session, so a refusal that the front end can be
// told of is none.
func (s *session) handle(m *message) (*reply, error) {
	defer func() { closeAll(m.fds...) }()
	h, known := handlers[m.request]
	if !known || len(m.payload) < h.payloadBytes || len(m.fds) < h.fds {
		return nil, refusal(m, fmt.Errorf("it is unknown, or incomplete with %d bytes and %d descriptors", len(m.payload), len(m.fds)))
	}
	var first uint32
	if len(m.payload) >= 4 {
		first = m.u32(0)
	}
	if err := s.prepare(m.request, first); err != nil { // in case the message came in parts
		return nil, err
	}
	s.device.mu.Lock()
	defer s.device.mu.Unlock()
	answer, err := h.serve(s, m)
	acknowledged := !h.answers && m.flags&flagNeedReply != 0 && s.record.protocol&protocolReplyAck != 0
	switch {
	case acknowledged && err != nil:
		s.device.noteFailure(refusal(m, err))
		return number(1), nil
	case acknowledged:
		return number(0), nil
	case err != nil:
		return nil, refusal(m, err)
	}
	return answer, nil
}

func (s *session) setFeatures(m *message) error {
	features := m.u64(0)
	if unknown := features &^ (commonFeatures | featureReadOnly); unknown != 0 {
		return fmt.Errorf("features %#x were not offered", unknown)
	}
	s.record.features = features
	s.updateQueues()
	return nil
}

func (s *session) setProtocolFeatures(m *message) error {
	if unknown := m.u64(0) &^ protocolFeatures; unknown != 0 {
		return fmt.Errorf("protocol features %#x were not offered", unknown)
	}
	s.record.protocol = m.u64(0)
	return nil
}

func (s *session) setBackendChannel(m *message) error {
	s.keep(nameBackend, m.takeFD(), s.announceSize)
	return nil
}

// getConfig gives zeroes for the fields of features that are not offered.
func (s *session) getConfig(m *message) (*reply, error) {
	offset, size, config := m.u32(0), m.u32(4), &s.record.config
	if int(size) != len(m.payload)-12 {
		return nil, errors.New("its size is not that of its payload")
	}
	payload := slices.Clone(m.payload)
	clear(payload[12:])
	copy(payload[12:], config[min(offset, uint32(len(config))):])
	if offset == 0 {
		s.record.sectorsRead = config.sectors()
	}
	return &reply{payload: payload}, nil
}
