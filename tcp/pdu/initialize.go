package pdu

// Fields of ICReq and ICResp, and their limits (NVMe/TCP 1.0, 3.6.2.2 and 3.6.2.3).
const (
	fieldVersion = 8
	fieldPDA     = 10
	fieldDigests = 11
	fieldLimit   = 12

	maxPDA        = 31
	minMaxH2CData = 4096
)

// ICReq is what a host asks for when it opens a connection (NVMe/TCP 1.0, 3.6.2.2).
type ICReq struct {
	HPDA         uint8
	HeaderDigest bool
	DataDigest   bool
	MaxR2T       uint32 // outstanding for one command, counted from zero
}

// ICResp is the controller's answer (NVMe/TCP 1.0, 3.6.2.3).
type ICResp struct {
	CPDA         uint8
	HeaderDigest bool
	DataDigest   bool
	MaxH2CData   uint32 // most data bytes in one H2CData
}

// initialization is the layout that the two share.
type initialization struct {
	pda          uint8
	header, data bool
	limit        uint32
}

// Put writes ICBytes to wire.
func (r ICReq) Put(wire []byte) {
	initialization{r.HPDA, r.HeaderDigest, r.DataDigest, r.MaxR2T}.put(wire, TypeICReq)
}

// Put writes ICBytes to wire.
func (r ICResp) Put(wire []byte) {
	initialization{r.CPDA, r.HeaderDigest, r.DataDigest, r.MaxH2CData}.put(wire, TypeICResp)
}

func (i initialization) put(wire []byte, t Type) {
	clear(wire[:ICBytes])
	putCommon(wire, t, ICBytes)
	wire[fieldPDA] = i.pda
	if i.header {
		wire[fieldDigests] |= byte(flagHeaderDigest)
	}
	if i.data {
		wire[fieldDigests] |= byte(flagDataDigest)
	}
	le.PutUint32(wire[fieldLimit:], i.limit)
}

// ParseICReq validates the fields of an ICReq that has passed Parse. It fails with an *Error.
func ParseICReq(wire []byte) (ICReq, error) {
	i, err := parseInitialization(wire)
	return ICReq{i.pda, i.header, i.data, i.limit}, err
}

// ParseICResp validates the fields of an ICResp that has passed Parse, as the answer to request
// (NVMe/TCP 1.0, 3.1 and 3.3.1.1). It fails with an *Error.
func ParseICResp(wire []byte, request ICReq) (ICResp, error) {
	i, err := parseInitialization(wire)
	switch {
	case err != nil:
	case i.header && !request.HeaderDigest, i.data && !request.DataDigest:
		err = InvalidField(fieldDigests, "ICResp turns on a digest that was not asked for")
	case i.limit < minMaxH2CData || i.limit%4 != 0:
		err = InvalidField(fieldLimit, "ICResp has MAXH2CDATA %d", i.limit)
	}
	return ICResp{i.pda, i.header, i.data, i.limit}, err
}

func parseInitialization(wire []byte) (initialization, error) {
	t, digests := Type(wire[FieldType]), Flags(wire[fieldDigests])
	i := initialization{wire[fieldPDA], digests&flagHeaderDigest != 0, digests&flagDataDigest != 0, le.Uint32(wire[fieldLimit:])}
	if version := le.Uint16(wire[fieldVersion:]); version != 0 {
		return i, Errorf(UnsupportedParameter, fieldVersion, "%v has format version %d", t, version)
	}
	if i.pda > maxPDA {
		return i, InvalidField(fieldPDA, "%v has data alignment %d", t, i.pda)
	}
	return i, nil
}

// Framings returns the two directions of a connection that began with request and response.
func Framings(request ICReq, response ICResp) (fromHost, fromController Framing) {
	fromController = Framing{HeaderDigest: response.HeaderDigest, DataDigest: response.DataDigest, PDA: request.HPDA}
	fromHost = fromController
	fromHost.FromHost, fromHost.PDA = true, response.CPDA
	return fromHost, fromController
}
