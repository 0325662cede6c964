package tcp

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/nvme/auth"
	"github.com/npid-project/npid/poller"
	"github.com/npid-project/npid/tcp/pdu"
)

const vendorOpcode = 0xc2 // moves data to the host

// scripted runs a test on synctest's clock, and checks that it leaves no connection or goroutine behind.
func scripted(t *testing.T, test func(*testing.T, *scriptedTarget)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		target := newScriptedTarget()
		t.Cleanup(func() {
			synctest.Wait()
			if target.open != 0 {
				t.Errorf("%d connections are still open", target.open)
			}
		})
		test(t, target)
	})
}

func ignore(opcode uint8) func(*session, nvme.Command) bool {
	return func(_ *session, command nvme.Command) bool { return command.Opcode == opcode }
}

func wantError(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got error %v, want %v", err, want)
	}
}

func TestConnectRespectsTheTargetsLimits(t *testing.T) {
	for _, c := range []struct {
		mqes           uint64
		maxCMD         uint16
		mdts           uint8
		depth, maxSize int
	}{
		{1023, 0, 0, 128, 128 << 10},
		{1, 0, 1, 1, 8 << 10},
		{127, 16, 255, 16, 128 << 10},
	} {
		scripted(t, func(t *testing.T, target *scriptedTarget) {
			target.entries, target.identity.MAXCMD, target.identity.MDTS, target.identity.KAS = c.mqes, c.maxCMD, c.mdts, 20
			o := target.options()
			o.Queues = 8
			info := target.connect(t, o).Info() // This target also lacks the keep-alive feature.
			if info.ID != testID || info.Queues != 3 || info.QueueDepth != c.depth || info.MaxTransferBytes != c.maxSize || info.KeepAlive != 6*time.Second {
				t.Errorf("%+v: id %d, %d queues of %d, %d bytes, %v", c, info.ID, info.Queues, info.QueueDepth, info.MaxTransferBytes, info.KeepAlive)
			}
		})
	}
}

func TestTargetsOwnKeepAliveTimeout(t *testing.T) {
	scripted(t, func(t *testing.T, target *scriptedTarget) {
		target.script = func(s *session, command nvme.Command) bool {
			return command.Opcode == nvme.AdminGetFeatures && s.respond(command, nvme.Success, 30000)
		}
		if got := target.connect(t, target.options()).Info().KeepAlive; got != 30*time.Second {
			t.Errorf("the timeout in force is %v", got)
		}
	})
}

func TestInCapsuleBytes(t *testing.T) {
	for _, c := range []struct {
		ioccsz uint32
		icdoff uint16
		want   int
	}{{0, 0, 0}, {4, 0, 0}, {260, 0, 4096}, {260, 1, 0}, {1<<32 - 1, 0, maxTransferBytes}} {
		if got := inCapsuleBytes(&nvme.IdentifyController{IOCCSZ: c.ioccsz, ICDOFF: c.icdoff}); got != c.want {
			t.Errorf("%+v: got %d", c, got)
		}
	}
}

func TestDeclinedDigestFollowsPolicy(t *testing.T) {
	for _, header := range []bool{true, false} {
		scripted(t, func(t *testing.T, target *scriptedTarget) {
			target.greeting = func(r *pdu.ICResp) { r.HeaderDigest, r.DataDigest = !header, header }
			o := target.options()
			_, err := Connect(t.Context(), o)
			wantError(t, err, ErrDigestDeclined)

			must(t, o.HeaderDigest.UnmarshalText([]byte("preferred")))
			o.DataDigest = DigestPreferred
			if info := target.connect(t, o).Info(); info.HeaderDigest == header || info.DataDigest != header {
				t.Errorf("digests: header %v, data %v", info.HeaderDigest, info.DataDigest)
			}
		})
	}
}

func testSecret(t *testing.T) *auth.Secret {
	secret, err := auth.ParseSecret("DHHC-1:00:" + zeroKey + ":")
	must(t, err)
	return secret
}

// zeroKey is 32 zero bytes and their CRC-32.
const zeroKey = "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAACtVQoZ"

func TestConnectErrors(t *testing.T) {
	answer := func(status nvme.Status, result uint64) func(*scriptedTarget, *Options) {
		return func(target *scriptedTarget, _ *Options) {
			target.script = func(s *session, command nvme.Command) bool {
				return isFabrics(command, nvme.FabricsConnect) && s.respond(command, status, result)
			}
		}
	}
	secret := testSecret(t)
	for name, c := range map[string]struct {
		arrange func(*scriptedTarget, *Options)
		want    error
	}{
		"unknown subsystem": {answer(nvme.ConnectInvalidParameters, connectBadSubNQN), ErrNoSubsystem},
		"other subsystem":   {func(target *scriptedTarget, _ *Options) { target.identity.SUBNQN[4] = 'x' }, ErrNoSubsystem},
		"host not allowed":  {answer(nvme.ConnectInvalidHost, 0), nvme.ConnectInvalidHost.Err()},
		"no secret":         {answer(nvme.Success, connectNeedsAuthentication), ErrAuthentication},
		"secure channel":    {answer(nvme.Success, connectNeedsSecureChannel), ErrAuthentication},
		"secret refused": {func(target *scriptedTarget, o *Options) {
			answer(nvme.Success, connectNeedsAuthentication)(target, o)
			o.Auth = &auth.CHAP{HostSecret: secret}
		}, ErrAuthentication},
		"target will not prove itself": {func(_ *scriptedTarget, o *Options) {
			o.Auth = &auth.CHAP{HostSecret: secret, ControllerSecret: secret}
		}, ErrAuthentication},
		"discovery will not prove itself": {func(_ *scriptedTarget, o *Options) {
			o.SubNQN, o.Auth = nvme.DiscoveryNQN, &auth.CHAP{HostSecret: secret, ControllerSecret: secret}
		}, ErrAuthentication},
		"silent at Connect":  {func(target *scriptedTarget, _ *Options) { target.script = ignore(nvme.OpFabrics) }, ErrTimeout},
		"silent at Identify": {func(target *scriptedTarget, _ *Options) { target.script = ignore(nvme.AdminIdentify) }, ErrTimeout},
		"never ready": {func(target *scriptedTarget, _ *Options) {
			target.script = func(s *session, command nvme.Command) bool {
				return isFabrics(command, nvme.FabricsPropertySet) && s.respond(command, nvme.Success, 0)
			}
		}, ErrTimeout},
	} {
		t.Run(name, func(t *testing.T) {
			scripted(t, func(t *testing.T, target *scriptedTarget) {
				o := target.options()
				c.arrange(target, &o)
				_, err := Connect(t.Context(), o)
				wantError(t, err, c.want)
			})
		})
	}
}

func TestNoFallbackToPlaintext(t *testing.T) {
	scripted(t, func(t *testing.T, target *scriptedTarget) {
		key, err := auth.ParseTLSKey("NVMeTLSkey-1:01:" + zeroKey + ":")
		must(t, err)
		o := target.options()
		o.TLS = &auth.TLS{Key: key}
		if _, err := Connect(t.Context(), o); err == nil || len(target.seen(nvme.OpFabrics)) > 0 {
			t.Errorf("a target without TLS got commands; the error is %v", err)
		}
	})
}

func TestBadOptions(t *testing.T) {
	for want, spoil := range map[string]func(*Options){
		"host NQN":      func(o *Options) { o.HostNQN = "" },
		"subsystem NQN": func(o *Options) { o.SubNQN = strings.Repeat("n", 224) },
		"keep-alive":    func(o *Options) { o.KeepAlive = -1 },
		"negative":      func(o *Options) { o.CommandTimeout = -1 },
		"I/O queues":    func(o *Options) { o.Queues = 1 << 16 },
	} {
		o := newScriptedTarget().options()
		spoil(&o)
		if _, err := Connect(t.Context(), o); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error about %s", err, want)
		}
	}
}

func TestHandshakeTimerStartsAfterDialing(t *testing.T) {
	scripted(t, func(t *testing.T, target *scriptedTarget) {
		o := target.options()
		o.Dial = func(context.Context, string, string) (net.Conn, error) {
			time.Sleep(4 * time.Second)
			host, silent := net.Pipe()
			go func() { _, _ = io.Copy(io.Discard, silent) }()
			return host, nil
		}
		var err error
		if took := timed(func() { _, err = Connect(t.Context(), o) }); took != 4*time.Second+defaultAdminTimeout {
			t.Errorf("gave up after %v", took)
		}
		wantError(t, err, ErrTimeout)
	})
}

func TestContextLimitsOnlyConnecting(t *testing.T) {
	scripted(t, func(t *testing.T, target *scriptedTarget) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		c, err := Connect(ctx, target.options())
		must(t, err)
		defer c.Close()

		silent := newScriptedTarget()
		silent.script = ignore(nvme.AdminIdentify)
		_, err = Connect(ctx, silent.options())
		wantError(t, err, context.DeadlineExceeded)
		time.Sleep(time.Minute)
		must(t, c.Err())
	})
}

func TestKeepAliveHasItsOwnPlace(t *testing.T) {
	scripted(t, func(t *testing.T, target *scriptedTarget) {
		target.script, target.identity.OAES = ignore(vendorOpcode), nvme.NoticeANAChanged
		o := target.options()
		o.AdminTimeout, o.Notices = time.Hour, nvme.NoticeANAChanged
		c := target.connect(t, o)
		for range 100 {
			go func() { _, _ = c.execute(t.Context(), "test", nvme.Command{Opcode: vendorOpcode}, nil) }()
		}
		time.Sleep(10*time.Second + 1)
		entries := int(target.seen(nvme.OpFabrics)[0].CDW11) + 1
		stuck := len(target.seen(vendorOpcode)) + len(target.seen(nvme.AdminAsyncEvent))
		if pings := len(target.seen(nvme.AdminKeepAlive)); pings != 8 || stuck+1 != entries-1 {
			t.Errorf("%d keep-alives, beside %d commands in a queue of %d entries", pings, stuck, entries)
		}
	})
}

func TestCallerMayLeaveAnAdminCommand(t *testing.T) {
	scripted(t, func(t *testing.T, target *scriptedTarget) {
		target.script = func(s *session, command nvme.Command) bool {
			if command.Opcode == vendorOpcode {
				time.AfterFunc(2*time.Second, func() { s.give(command, []byte("too late")) })
			}
			return command.Opcode == vendorOpcode
		}
		c := target.connect(t, target.options())
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		data := make([]byte, 8)
		_, err := c.execute(ctx, "test", nvme.Command{Opcode: vendorOpcode}, data)
		wantError(t, err, context.DeadlineExceeded)
		time.Sleep(time.Minute)
		must(t, c.Err())
		wantBytes(t, "the caller's buffer", data, make([]byte, 8))
	})
}

func TestAdminQueueFaults(t *testing.T) {
	for name, c := range map[string]struct {
		answer func(*session, nvme.Command)
		term   pdu.FatalStatus // zero if the connection survives
	}{
		"damaged data": {func(s *session, command nvme.Command) {
			wire := s.dataPDU(command, 0, make([]byte, 8), lastAndSuccess)
			wire[len(wire)-5] ^= 1
			s.write(wire)
		}, 0},
		"too much data": {func(s *session, command nvme.Command) {
			s.write(s.dataPDU(command, 0, make([]byte, 9), lastAndSuccess)[:28])
		}, pdu.DataOutOfRange},
		"no data":    {func(s *session, command nvme.Command) { s.respond(command, nvme.Success, 0) }, pdu.SequenceError},
		"unknown id": {func(s *session, _ nvme.Command) { s.respond(nvme.Command{CID: 999}, nvme.Success, 0) }, pdu.InvalidHeaderField},
	} {
		t.Run(name, func(t *testing.T) {
			scripted(t, func(t *testing.T, target *scriptedTarget) {
				target.script = func(s *session, command nvme.Command) bool {
					if command.Opcode == vendorOpcode {
						c.answer(s, command)
					}
					return command.Opcode == vendorOpcode
				}
				controller := target.connect(t, target.options())
				_, err := controller.execute(t.Context(), "test", nvme.Command{Opcode: vendorOpcode}, make([]byte, 8))
				synctest.Wait()
				if c.term == 0 {
					wantError(t, err, accel.ErrDigest)
					must(t, controller.Err())
				} else if err == nil || !slices.Equal(target.terms, []pdu.FatalStatus{c.term}) {
					t.Errorf("error %v, termination requests %v", err, target.terms)
				}
			})
		})
	}
}

func TestEventsAreRequestedUntilRefused(t *testing.T) {
	scripted(t, func(t *testing.T, target *scriptedTarget) {
		events := []nvme.AsyncEvent{nvme.EventANAChanged, nvme.EventNamespaceChanged}
		target.identity.OAES = nvme.NoticeANAChanged | nvme.NoticeNamespaceChanged
		target.script = func(s *session, command nvme.Command) bool {
			if command.Opcode != nvme.AdminAsyncEvent {
				return false
			}
			if n := len(target.seen(nvme.AdminAsyncEvent)); n <= len(events) {
				return s.respond(command, nvme.Success, uint64(events[n-1]))
			}
			return s.respond(command, nvme.AsyncEventLimitExceeded, 0)
		}
		o := target.options()
		o.Notices = target.identity.OAES | nvme.NoticeDiscoveryChanged
		c := target.connect(t, o)
		got := []nvme.AsyncEvent{<-c.Events(), <-c.Events()}
		time.Sleep(time.Minute)
		enabled := target.seen(nvme.AdminSetFeatures)[1].CDW11
		if requests := len(target.seen(nvme.AdminAsyncEvent)); !slices.Equal(got, events) || requests != 3 || enabled != target.identity.OAES {
			t.Errorf("events %x from %d requests, with notices %#x", got, requests, enabled)
		}
	})
}

func TestAssociationDiesWhole(t *testing.T) {
	reason := errors.New("cable pulled")
	for name, end := range map[string]func(*Controller, *Queue){
		"controller": func(c *Controller, _ *Queue) { c.Fail(reason) },
		"queue":      func(_ *Controller, q *Queue) { q.fail(reason) },
	} {
		t.Run(name, func(t *testing.T) {
			scripted(t, func(t *testing.T, target *scriptedTarget) {
				p, err := poller.New(poller.Config{})
				must(t, err)
				defer p.Close()
				o := target.options()
				o.Queues = 2
				c := target.connect(t, o)
				first, err := c.ConnectQueue(t.Context(), 1, p)
				must(t, err)
				second, err := c.ConnectQueue(t.Context(), 2, p)
				must(t, err)
				if _, err = c.ConnectQueue(t.Context(), 3, p); err == nil {
					t.Error("connected a queue that was not granted")
				}
				p.Turn()
				end(c, first)
				time.Sleep(time.Minute)
				p.Turn()
				for _, err := range []error{c.Err(), first.Err(), second.Err()} {
					wantError(t, err, reason)
				}
				if len(target.seen(nvme.AdminKeepAlive)) > 0 {
					t.Error("keep-alives went on")
				}
			})
		})
	}
}

func TestShutdownOutlivesTheQueues(t *testing.T) {
	scripted(t, func(t *testing.T, target *scriptedTarget) {
		p, err := poller.New(poller.Config{})
		must(t, err)
		defer p.Close()
		target.script = func(_ *session, command nvme.Command) bool {
			if isFabrics(command, nvme.FabricsPropertySet) && command.CDW12&nvme.CCShutdownMask != 0 {
				time.Sleep(time.Second)
			}
			return false
		}
		c := target.connect(t, target.options())
		q, err := c.ConnectQueue(t.Context(), 1, p)
		must(t, err)
		result := make(chan error)
		go func() { result <- c.Shutdown(t.Context()) }()
		synctest.Wait()
		q.fail(io.EOF)
		must(t, <-result)
		wantError(t, c.Err(), ErrClosed)
	})
}

func TestLongLogIsReadInParts(t *testing.T) {
	scripted(t, func(t *testing.T, target *scriptedTarget) {
		log := randomBytes(1, 20000)
		target.identity.MDTS = 1
		target.script = func(s *session, command nvme.Command) bool {
			return command.Opcode == nvme.AdminGetLogPage && s.give(command, log[command.CDW12:][:command.SGL().Length])
		}
		got := make([]byte, len(log))
		must(t, target.connect(t, target.options()).ReadLog(t.Context(), nvme.LogANA, 0, got))
		wantBytes(t, "log", got, log)
		var retained []bool
		for _, command := range target.seen(nvme.AdminGetLogPage) {
			retained = append(retained, command.CDW10&nvme.RetainAsyncEvent != 0)
		}
		if !slices.Equal(retained, []bool{true, true, false}) {
			t.Errorf("the event was retained: %v", retained)
		}
	})
}

func TestActiveNamespacesOverPages(t *testing.T) {
	scripted(t, func(t *testing.T, target *scriptedTarget) {
		target.script = func(s *session, command nvme.Command) bool {
			if command.Opcode != nvme.AdminIdentify || uint8(command.CDW10) != nvme.CNSActiveNamespaces {
				return false
			}
			page := make([]byte, nvme.IdentifyBytes)
			for i := range min(1024, 1500-command.NSID) {
				binary.LittleEndian.PutUint32(page[4*i:], command.NSID+i+1)
			}
			return s.give(command, page)
		}
		c := target.connect(t, target.options())
		active, err := c.ActiveNamespaces(t.Context())
		must(t, err)
		ids, err := c.NamespaceIDs(t.Context(), 1) // This target has none.
		if len(active) != 1500 || active[1499] != 1500 || ids != (NamespaceIDs{}) || err != nil {
			t.Errorf("%d namespaces; identifiers %v, %v", len(active), ids, err)
		}
	})
}
