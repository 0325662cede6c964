package nvme

// OpFabrics is the opcode of every Fabrics command. The low byte of NSID holds its type (NVMe 2.1, 4.1.2).
const OpFabrics uint8 = 0x7f

// Fabrics command types (NVMe 2.1, 6).
const (
	FabricsPropertySet uint8 = 0x00
	FabricsConnect     uint8 = 0x01
	FabricsPropertyGet uint8 = 0x04
	FabricsAuthSend    uint8 = 0x05
	FabricsAuthReceive uint8 = 0x06
)

// DiscoveryNQN is the well-known name of every discovery subsystem (NVMe 2.1, Discovery Controller).
const DiscoveryNQN = "nqn.2014-08.org.nvmexpress.discovery"

// MaxNQNBytes is the longest NVMe qualified name (NVMe 2.1, 4.7).
const MaxNQNBytes = 223

// AnyController asks Connect for a new controller (NVMe 2.1, 6.3).
const AnyController uint16 = 0xffff

// Sizes of the Fabrics layouts.
const (
	ConnectDataBytes     = 1024
	DiscoveryHeaderBytes = 1024
	DiscoveryEntryBytes  = 1024
)

// Values in a DiscoveryEntry (NVMe 2.1, Discovery Log Page).
const (
	TransportTCP uint8 = 3

	FamilyIPv4 uint8 = 1
	FamilyIPv6 uint8 = 2

	SubtypeReferral uint8 = 1
	SubtypeNVM      uint8 = 2
)

// ConnectData is the data of a Connect command (NVMe 2.1, 6.3).
type ConnectData struct {
	HostID  [16]byte
	CNTLID  uint16
	_       [238]byte
	SUBNQN  [256]byte
	HOSTNQN [256]byte
	_       [256]byte
}

// DiscoveryHeader starts the discovery log (NVMe 2.1, Discovery Log Page).
type DiscoveryHeader struct {
	Generation uint64
	Records    uint64
	Format     uint16
	_          [1006]byte
}

// DiscoveryEntry is one record of the discovery log. Fields bear the specification's names
// (NVMe 2.1, Discovery Log Page).
type DiscoveryEntry struct {
	TRTYPE  uint8
	ADRFAM  uint8
	SUBTYPE uint8
	TREQ    uint8
	PORTID  uint16
	CNTLID  uint16
	ASQSZ   uint16
	EFLAGS  uint16
	_       [20]byte
	TRSVCID [32]byte
	_       [192]byte
	SUBNQN  [256]byte
	TRADDR  [256]byte
	TSAS    [256]byte
}
