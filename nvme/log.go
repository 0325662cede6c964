package nvme

// Log page identifiers (NVMe 1.4, 5.14.1).
const (
	LogError             uint8 = 0x01
	LogSMART             uint8 = 0x02
	LogFirmwareSlot      uint8 = 0x03
	LogChangedNamespaces uint8 = 0x04
	LogCommandEffects    uint8 = 0x05
	LogANA               uint8 = 0x0c
	LogDiscovery         uint8 = 0x70
)

// RetainAsyncEvent is the RAE bit in CDW10 of Get Log Page (NVMe 1.4, 5.14).
const RetainAsyncEvent uint32 = 1 << 15

// GetLogPage builds the command that reads part of a log. Offset and length are multiples of four
// (NVMe 1.4, 5.14).
func GetLogPage(page uint8, nsid uint32, offset uint64, length int) Command {
	dwords := uint32(length/4 - 1)
	return Command{
		Opcode: AdminGetLogPage, NSID: nsid,
		CDW10: dwords<<16 | uint32(page), CDW11: dwords >> 16,
		CDW12: uint32(offset), CDW13: uint32(offset >> 32),
	}
}

// Sizes of logs and their entries.
const (
	SMARTLogBytes   = 512
	ErrorEntryBytes = 64
)

// SMARTLog is the SMART / Health Information page (NVMe 1.4, 5.14.1.2).
type SMARTLog struct {
	CriticalWarning   uint8
	TemperatureKelvin uint16
	AvailableSpare    uint8
	SpareThreshold    uint8
	PercentageUsed    uint8
	_                 [26]byte
	DataUnitsRead     Uint128 // thousands of 512 bytes, rounded up
	DataUnitsWritten  Uint128
	HostReads         Uint128
	HostWrites        Uint128
	BusyMinutes       Uint128
	PowerCycles       Uint128
	PowerOnHours      Uint128
	UnsafeShutdowns   Uint128
	MediaErrors       Uint128
	ErrorLogEntries   Uint128
	_                 [320]byte
}

// ErrorEntry is one entry of the Error Information page (NVMe 1.4, 5.14.1).
type ErrorEntry struct {
	Count             uint64
	SQID              uint16
	CID               uint16
	StatusPhase       uint16
	ParameterLocation uint16
	LBA               uint64
	NSID              uint32
	_                 [1]byte
	TransportType     uint8
	_                 [34]byte
}
