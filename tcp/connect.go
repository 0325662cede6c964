package tcp

import (
	"context"
	"errors"
	"fmt"

	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/tcp/pdu"
)

// Parts of the result of Connect (NVMe 2.1, 6.3).
const (
	connectNeedsAuthentication = 1 << 17
	connectNeedsSecureChannel  = 1 << 18
	// connectBadSubNQN names the SUBNQN field of the data as the invalid parameter.
	connectBadSubNQN    = 1<<16 | 256
	connectBadFieldMask = 1<<17 - 1
)

// open dials, secures and initializes a connection, and runs setUp on it.
// If that fails or ctx ends first, the connection is closed.
func open(ctx context.Context, o *Options, setUp func(*blockingConn) error) (*blockingConn, error) {
	dialing, cancel := context.WithTimeout(ctx, o.AdminTimeout)
	conn, err := o.Dial(dialing, "tcp", o.Address)
	cancel()
	if err != nil {
		return nil, err
	}
	// With no linger, closing the socket discards unsent data, even if the process dies. So the kernel cannot send
	// old writes later.
	setLinger(conn, lingerNever)
	bc := newBlockingConn(conn, o.AdminTimeout)
	stop := context.AfterFunc(ctx, func() { _ = bc.fail(context.Cause(ctx)) })
	err = bc.secure(o)
	if err == nil {
		err = bc.initialize(o)
	}
	if err == nil {
		err = setUp(bc)
	}
	if !stop() && err == nil {
		err = context.Cause(ctx)
	}
	if err != nil {
		_ = bc.fail(err)
		return nil, err
	}
	return bc, nil
}

// initialize exchanges ICReq and ICResp (NVMe/TCP 1.0, 3.1).
func (bc *blockingConn) initialize(o *Options) error {
	defer bc.failAfter("initializing the connection", bc.timeout)()
	// HPDA and MAXR2T stay zero: Linux's target accepts no other HPDA, and its older versions no other MAXR2T.
	request := pdu.ICReq{HeaderDigest: o.HeaderDigest != DigestOff, DataDigest: o.DataDigest != DigestOff}
	wire := make([]byte, pdu.ICBytes)
	request.Put(wire)
	if err := bc.write(wire); err != nil {
		return err
	}
	response, err := bc.readICResp(request)
	if err != nil {
		if err = bc.reject(err); o.TLS == nil && !errors.Is(err, ErrTimeout) {
			return fmt.Errorf("no NVMe/TCP greeting (does the target require TLS?): %w", err)
		}
		return err
	}
	switch {
	case o.HeaderDigest == DigestRequired && !response.HeaderDigest:
		return fmt.Errorf("%w: the header digest", ErrDigestDeclined)
	case o.DataDigest == DigestRequired && !response.DataDigest:
		return fmt.Errorf("%w: the data digest", ErrDigestDeclined)
	}
	bc.tx, bc.rx = pdu.Framings(request, response)
	bc.maxH2CBytes = response.MaxH2CData
	return nil
}

func (bc *blockingConn) readICResp(request pdu.ICReq) (pdu.ICResp, error) {
	frame, err := bc.readHeader()
	if err != nil {
		return pdu.ICResp{}, err
	}
	if frame.Type != pdu.TypeICResp {
		return pdu.ICResp{}, unexpected(frame, bc.header[:])
	}
	return pdu.ParseICResp(bc.header[:], request)
}

func fabrics(commandType uint8) nvme.Command {
	return nvme.Command{Opcode: nvme.OpFabrics, NSID: uint32(commandType)}
}

// connect creates a queue that holds depth commands, and authenticates if the target asks (NVMe 2.1, 6.3).
func (bc *blockingConn) connect(o *Options, controller, qid uint16, depth int) (id uint16, authenticated bool, err error) {
	data := nvme.ConnectData{HostID: o.HostID, CNTLID: controller}
	copy(data.SUBNQN[:], o.SubNQN)
	copy(data.HOSTNQN[:], o.HostNQN)
	command := fabrics(nvme.FabricsConnect)
	// SQSIZE counts from zero, and one entry always stays empty (NVMe 1.4, 4.1.2).
	command.CDW10, command.CDW11 = uint32(qid)<<16, uint32(depth)
	if qid == 0 && !o.noKeepAliveTimer {
		command.CDW12 = uint32(o.KeepAlive.Milliseconds())
	}
	result, err := bc.do("Connect", command, nvme.Marshal(&data))
	switch {
	case hasStatus(err, nvme.ConnectInvalidParameters) && result&connectBadFieldMask == connectBadSubNQN:
		err = fmt.Errorf("%w: %w", ErrNoSubsystem, err)
	case err != nil:
	case result&connectNeedsSecureChannel != 0:
		err = fmt.Errorf("%w: the target requires secure channel concatenation, which is not supported", ErrAuthentication)
	case result&connectNeedsAuthentication != 0:
		authenticated, err = true, bc.authenticate(o)
	}
	return uint16(result), authenticated, err
}

func hasStatus(err error, code nvme.Status) bool {
	refusal, ok := errors.AsType[nvme.StatusError](err)
	return ok && refusal.Status.Code() == code
}

// isRefusal reports whether the target answered with an error, so that the connection still works.
func isRefusal(err error) bool {
	_, ok := errors.AsType[nvme.StatusError](err)
	return ok
}

// propertyGet builds the command that reads a register (NVMe 2.1, 6.5).
func propertyGet(offset uint32) nvme.Command {
	command := fabrics(nvme.FabricsPropertyGet)
	command.CDW11 = offset
	if offset == nvme.RegCAP {
		command.CDW10 = 1 // eight bytes wide
	}
	return command
}

// propertySet builds the command that writes a register (NVMe 2.1, 6.6).
func propertySet(offset, value uint32) nvme.Command {
	command := fabrics(nvme.FabricsPropertySet)
	command.CDW11, command.CDW12 = offset, value
	return command
}
