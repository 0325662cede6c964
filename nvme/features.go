package nvme

// Feature identifiers, in the low byte of CDW10 (NVMe 1.4, 5.21.1).
const (
	FeatureArbitration          uint8 = 0x01
	FeaturePowerManagement      uint8 = 0x02
	FeatureTemperatureThreshold uint8 = 0x04
	FeatureErrorRecovery        uint8 = 0x05
	FeatureVolatileWriteCache   uint8 = 0x06
	FeatureNumberOfQueues       uint8 = 0x07
	FeatureInterruptCoalescing  uint8 = 0x08
	FeatureInterruptVector      uint8 = 0x09
	FeatureWriteAtomicity       uint8 = 0x0a
	FeatureAsyncEventConfig     uint8 = 0x0b
	FeatureTimestamp            uint8 = 0x0e
	FeatureKeepAliveTimer       uint8 = 0x0f
	FeatureHostBehavior         uint8 = 0x16
)

// Notices, as bits of IdentifyController.OAES and of FeatureAsyncEventConfig (NVMe 1.4, 5.21.1.11).
const (
	NoticeNamespaceChanged uint32 = 1 << 8
	NoticeANAChanged       uint32 = 1 << 11
	NoticeDiscoveryChanged uint32 = 1 << 31
)

// AsyncEvent is the result of an Asynchronous Event Request: the type in bits 0-2, its information in bits 8-15,
// and the log that clears it in bits 16-23 (NVMe 1.4, 5.2).
type AsyncEvent uint32

// Events of the notice type (NVMe 1.4, 5.2).
const (
	EventNamespaceChanged = AsyncEvent(LogChangedNamespaces)<<16 | 0x00<<8 | 2
	EventANAChanged       = AsyncEvent(LogANA)<<16 | 0x03<<8 | 2
	EventDiscoveryChanged = AsyncEvent(LogDiscovery)<<16 | 0xf0<<8 | 2
)

// LogPage is the log that the host must read to get further events of this kind.
func (e AsyncEvent) LogPage() uint8 { return uint8(e >> 16) }
