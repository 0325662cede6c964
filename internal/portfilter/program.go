package portfilter

import (
	"encoding/binary"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"golang.org/x/sys/unix"
)

// Verdicts of a TCX program. A packet that is admitted goes on to any other program.
const (
	verdictNext = -1
	verdictDrop = 2
)

// Offsets in struct __sk_buff and struct bpf_sock, of Linux's include/uapi/linux/bpf.h.
const (
	skbProtocol = 16
	skbHasVLAN  = 20
	skbVLAN     = 24
	socketState = 72
)

// The program's stack. It copies headers there, since reading them in place would need CAP_PERFMON.
const (
	ipHeader    = -40
	ports       = ipHeader - 8 // the first four bytes of the transport header
	tuple       = ports - 40   // struct bpf_sock_tuple
	source      = tuple - 24   // a key
	destination = source - 24  // a key
	zero        = destination - 8

	keyPort = 16
)

// Registers that outlast a call.
const (
	packet          = asm.R6
	transportOffset = asm.R7
	protocol        = asm.R8
)

const (
	ethernetBytes = 14
	portDNS       = 53
)

// family is what differs between IPv4 and IPv6.
type family struct {
	name                 string // the label of its code
	headerBytes          int32
	sourceAt, addressLen int16
	// findTransport sets transportOffset and protocol, or jumps to "fragment".
	findTransport          asm.Instructions
	icmp                   int32
	icmpTypes              []int32
	dhcpServer, dhcpClient uint16
}

func families() []family {
	const hopByHop, fragmentHeader = 0, 44
	return []family{{
		name: "ipv4", headerBytes: 20, sourceAt: 12, addressLen: 4, dhcpServer: 67, dhcpClient: 68,
		icmp: unix.IPPROTO_ICMP, icmpTypes: []int32{3, 11, 12}, // the errors, of which 3 includes "fragmentation needed"
		findTransport: asm.Instructions{
			load(asm.R1, ipHeader+6, asm.Half),
			asm.JSet.Imm(asm.R1, wire(0x1fff), "fragment"),
			load(protocol, ipHeader+9, asm.Byte),
			load(transportOffset, ipHeader, asm.Byte),
			asm.And.Imm(transportOffset, 0xf), asm.LSh.Imm(transportOffset, 2), asm.Add.Imm(transportOffset, ethernetBytes),
		},
	}, {
		name: "ipv6", headerBytes: 40, sourceAt: 8, addressLen: 16, dhcpServer: 547, dhcpClient: 546,
		icmp: unix.IPPROTO_ICMPV6, icmpTypes: []int32{1, 2, 3, 4, 130, 134, 135, 136}, // errors, multicast queries, neighbour discovery
		findTransport: slices.Concat(asm.Instructions{
			load(protocol, ipHeader+6, asm.Byte),
			asm.JEq.Imm(protocol, fragmentHeader, "fragment"),
			asm.Mov.Imm(transportOffset, ethernetBytes+40),
			asm.JNE.Imm(protocol, hopByHop, "ipv6 transport"),
		}, copyBytes(ports, 4), asm.Instructions{
			load(protocol, ports, asm.Byte),
			load(asm.R1, ports+1, asm.Byte),
			asm.Add.Imm(asm.R1, 1), asm.LSh.Imm(asm.R1, 3), asm.Add.Reg(transportOffset, asm.R1),
		}),
	}}
}

// program returns the filter. drops has one counter for each CPU.
func program(targets, listeners, drops *ebpf.Map) asm.Instructions {
	code := asm.Instructions{
		asm.Mov.Reg(packet, asm.R1),
		// A frame of a VLAN belongs to that VLAN's interface. VLAN 0 carries only a priority.
		asm.LoadMem(asm.R1, packet, skbHasVLAN, asm.Word),
		asm.JEq.Imm(asm.R1, 0, "untagged"),
		asm.LoadMem(asm.R1, packet, skbVLAN, asm.Word),
		asm.JSet.Imm(asm.R1, 0xfff, "admit"),
		asm.Mov.Imm(asm.R1, 0).WithSymbol("untagged"),
	}
	for at := int16(zero); at < 0; at += 8 {
		code = append(code, asm.StoreMem(asm.RFP, at, asm.R1, asm.DWord))
	}
	code = append(code,
		asm.Mov.Imm(transportOffset, ethernetBytes),
		asm.LoadMem(asm.R1, packet, skbProtocol, asm.Word),
		asm.JEq.Imm(asm.R1, wire(unix.ETH_P_IP), "ipv4"),
		asm.JEq.Imm(asm.R1, wire(unix.ETH_P_IPV6), "ipv6"))
	for _, kind := range []uint16{unix.ETH_P_ARP, unix.ETH_P_SLOW, unix.ETH_P_LLDP, unix.ETH_P_PAE} {
		code = append(code, asm.JEq.Imm(asm.R1, wire(kind), "admit"))
	}
	code = append(code, asm.Ja.Label("drop"))
	for _, f := range families() {
		code = slices.Concat(code, f.parse(), f.judge(targets, listeners))
	}
	return slices.Concat(code,
		// A later fragment has no ports, so only its address is checked.
		labelled("fragment", lookUp(targets, source)),
		asm.Instructions{
			asm.JNE.Imm(asm.R0, 0, "admit"),
			asm.Ja.Label("drop"),
			asm.Mov.Imm(asm.R0, verdictNext).WithSymbol("admit"), asm.Return(),
		},
		labelled("drop", lookUp(drops, zero)),
		asm.Instructions{
			asm.JEq.Imm(asm.R0, 0, "counted"),
			asm.LoadMem(asm.R1, asm.R0, 0, asm.DWord), asm.Add.Imm(asm.R1, 1), asm.StoreMem(asm.R0, 0, asm.R1, asm.DWord),
			asm.Mov.Imm(asm.R0, verdictDrop).WithSymbol("counted"), asm.Return(),
		})
}

// parse fills the keys and the tuple.
func (f family) parse() asm.Instructions {
	code := labelled(f.name, copyBytes(ipHeader, f.headerBytes))
	for i, key := range []int16{source, destination} {
		if f.addressLen == 4 {
			code = append(code, asm.StoreImm(asm.RFP, key+10, 0xffff, asm.Half))
		}
		from := ipHeader + f.sourceAt + int16(i)*f.addressLen
		code = append(code, move(key+keyPort-f.addressLen, from, f.addressLen)...)
	}
	return slices.Concat(code, f.findTransport, labelled(f.name+" transport", copyBytes(ports, 4)),
		move(tuple, ipHeader+f.sourceAt, 2*f.addressLen), move(tuple+2*f.addressLen, ports, 4),
		asm.Instructions{
			load(asm.R1, ports, asm.Half), asm.StoreMem(asm.RFP, source+keyPort, asm.R1, asm.Half),
			load(asm.R2, ports+2, asm.Half), asm.StoreMem(asm.RFP, destination+keyPort, asm.R2, asm.Half),
		})
}

// judge starts with the source port in R1, and the destination port in R2.
func (f family) judge(targets, listeners *ebpf.Map) asm.Instructions {
	tcp, udp, dns, connection := f.name+" tcp", f.name+" udp", f.name+" dns", f.name+" connection"
	code := asm.Instructions{
		asm.JEq.Imm(protocol, unix.IPPROTO_TCP, tcp),
		asm.JEq.Imm(protocol, unix.IPPROTO_UDP, udp),
		asm.JNE.Imm(protocol, f.icmp, "drop"),
		load(asm.R1, ports, asm.Byte),
	}
	for _, kind := range f.icmpTypes {
		code = append(code, asm.JEq.Imm(asm.R1, kind, "admit"))
	}
	return slices.Concat(code,
		asm.Instructions{
			asm.Ja.Label("drop"),
			asm.JEq.Imm(asm.R1, wire(portDNS), dns).WithSymbol(udp),
			asm.JNE.Imm(asm.R1, wire(f.dhcpServer), "drop"),
			asm.JEq.Imm(asm.R2, wire(f.dhcpClient), "admit"),
			asm.Ja.Label("drop"),
		},
		labelled(dns, f.admitIfConnected(asm.FnSkLookupUdp)),

		labelled(tcp, lookUp(listeners, destination)),
		asm.Instructions{asm.JNE.Imm(asm.R0, 0, "admit"), asm.Mov.Imm(asm.R1, 0),
			asm.StoreMem(asm.RFP, destination, asm.R1, asm.DWord), asm.StoreMem(asm.RFP, destination+8, asm.R1, asm.DWord)},
		lookUp(listeners, destination),
		asm.Instructions{asm.JNE.Imm(asm.R0, 0, "admit"), load(asm.R1, ports, asm.Half), asm.JEq.Imm(asm.R1, wire(portDNS), connection)},
		lookUp(targets, source),
		asm.Instructions{asm.JEq.Imm(asm.R0, 0, "drop")},
		labelled(connection, f.admitIfConnected(asm.FnSkcLookupTcp)))
}

// admitIfConnected admits a packet that belongs to a connected socket, and drops any other.
func (f family) admitIfConnected(helper asm.BuiltinFunc) asm.Instructions {
	const thisNamespace = -1
	return asm.Instructions{
		asm.Mov.Reg(asm.R1, packet),
		asm.Mov.Reg(asm.R2, asm.RFP), asm.Add.Imm(asm.R2, tuple),
		asm.Mov.Imm(asm.R3, int32(2*f.addressLen+4)), asm.Mov.Imm(asm.R4, thisNamespace), asm.Mov.Imm(asm.R5, 0),
		helper.Call(),
		asm.JEq.Imm(asm.R0, 0, "drop"),
		asm.LoadMem(protocol, asm.R0, socketState, asm.Word),
		asm.Mov.Reg(asm.R1, asm.R0), asm.FnSkRelease.Call(),
		// A socket that takes packets from anyone does not show that this machine started the exchange.
		asm.JEq.Imm(protocol, unix.BPF_TCP_LISTEN, "drop"),
		asm.JEq.Imm(protocol, unix.BPF_TCP_CLOSE, "drop"),
		asm.Ja.Label("admit"),
	}
}

// copyBytes copies from transportOffset to the stack, and drops a packet that is too short.
func copyBytes(to, length int32) asm.Instructions {
	return asm.Instructions{
		asm.Mov.Reg(asm.R1, packet), asm.Mov.Reg(asm.R2, transportOffset),
		asm.Mov.Reg(asm.R3, asm.RFP), asm.Add.Imm(asm.R3, to), asm.Mov.Imm(asm.R4, length),
		asm.FnSkbLoadBytes.Call(),
		asm.JNE.Imm(asm.R0, 0, "drop"),
	}
}

func lookUp(table *ebpf.Map, key int32) asm.Instructions {
	return asm.Instructions{
		asm.LoadMapPtr(asm.R1, table.FD()), asm.Mov.Reg(asm.R2, asm.RFP), asm.Add.Imm(asm.R2, key), asm.FnMapLookupElem.Call(),
	}
}

func move(to, from, length int16) (code asm.Instructions) {
	for at := int16(0); at < length; at += 4 {
		code = append(code, load(asm.R1, from+at, asm.Word), asm.StoreMem(asm.RFP, to+at, asm.R1, asm.Word))
	}
	return code
}

func load(into asm.Register, at int16, size asm.Size) asm.Instruction {
	return asm.LoadMem(into, asm.RFP, at, size)
}

func labelled(label string, code asm.Instructions) asm.Instructions {
	code[0] = code[0].WithSymbol(label)
	return code
}

// wire returns what a register holds after loading a number that is in network order.
func wire(number uint16) int32 {
	return int32(binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, number)))
}
