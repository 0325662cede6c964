package nvme

import (
	"encoding/binary"
	"reflect"
	"testing"
	"unsafe"
)

type offsets = map[string]int

func TestLayouts(t *testing.T) {
	for _, test := range []struct {
		layout any
		bytes  int
		fields offsets
	}{
		{Command{}, CommandBytes, offsets{"Flags": 1, "CID": 2, "NSID": 4, "MPTR": 16, "PRP1": 24, "PRP2": 32, "CDW10": 40, "CDW15": 60}},
		{Completion{}, CompletionBytes, offsets{"SQHead": 8, "SQID": 10, "CID": 12, "StatusPhase": 14}},
		{SGLDescriptor{}, SGLDescriptorBytes, offsets{"Length": 8, "Type": 15}},
		{DSMRange{}, 16, offsets{"Blocks": 4, "LBA": 8}},
		{CopyRange{}, 32, offsets{"LBA": 8, "NLB": 16}},
		{IdentifyController{}, IdentifyBytes, offsets{"ACWU": 532, "OCFS": 534}},
		{IdentifyNamespace{}, IdentifyBytes, offsets{"NACWU": 38, "MSSRL": 74, "MCL": 76, "MSRC": 80}},
		{LBAFormat{}, 4, offsets{"LBADS": 2, "RP": 3}},
		{IdentifyController{}, IdentifyBytes, offsets{
			"SSVID": 2, "SN": 4, "MN": 24, "FR": 64, "RAB": 72, "IEEE": 73, "CMIC": 76, "MDTS": 77, "CNTLID": 78,
			"VER": 80, "RTD3R": 84, "RTD3E": 88, "OAES": 92, "CTRATT": 96, "CNTRLTYPE": 111, "CRDT": 128,
			"OACS": 256, "ACL": 258, "AERL": 259, "FRMW": 260, "LPA": 261, "ELPE": 262, "NPSS": 263,
			"WCTEMP": 266, "CCTEMP": 268, "TNVMCAP": 280, "KAS": 320,
			"ANATT": 342, "ANACAP": 343, "ANAGRPMAX": 344, "NANAGRPID": 348, "CQT": 386,
			"SQES": 512, "CQES": 513, "MAXCMD": 514, "NN": 516, "ONCS": 520, "FUSES": 522, "FNA": 524, "VWC": 525,
			"AWUN": 526, "AWUPF": 528, "NWPC": 531, "SGLS": 536, "MNAN": 540, "SUBNQN": 768,
			"IOCCSZ": 1792, "IORCSZ": 1796, "ICDOFF": 1800, "FCATT": 1802, "MSDBD": 1803,
		}},
		{IdentifyNamespace{}, IdentifyBytes, offsets{
			"NCAP": 8, "NUSE": 16, "NSFEAT": 24, "NLBAF": 25, "FLBAS": 26, "MC": 27, "DPC": 28, "DPS": 29, "NMIC": 30,
			"RESCAP": 31, "DLFEAT": 33, "NVMCAP": 48, "ANAGRPID": 92, "NSATTR": 99, "NGUID": 104, "EUI64": 120, "LBAF": 128,
		}},
		{SMARTLog{}, SMARTLogBytes, offsets{
			"TemperatureKelvin": 1, "AvailableSpare": 3, "SpareThreshold": 4, "PercentageUsed": 5,
			"DataUnitsRead": 32, "DataUnitsWritten": 48, "HostReads": 64, "HostWrites": 80, "BusyMinutes": 96,
			"PowerCycles": 112, "PowerOnHours": 128, "UnsafeShutdowns": 144, "MediaErrors": 160, "ErrorLogEntries": 176,
		}},
		{ErrorEntry{}, ErrorEntryBytes, offsets{
			"SQID": 8, "CID": 10, "StatusPhase": 12, "ParameterLocation": 14, "LBA": 16, "NSID": 24, "TransportType": 29,
		}},
		{ConnectData{}, ConnectDataBytes, offsets{"CNTLID": 16, "SUBNQN": 256, "HOSTNQN": 512}},
		{DiscoveryHeader{}, DiscoveryHeaderBytes, offsets{"Records": 8, "Format": 16}},
		{DiscoveryEntry{}, DiscoveryEntryBytes, offsets{
			"ADRFAM": 1, "SUBTYPE": 2, "TREQ": 3, "PORTID": 4, "CNTLID": 6, "ASQSZ": 8, "EFLAGS": 10,
			"TRSVCID": 32, "SUBNQN": 256, "TRADDR": 512, "TSAS": 768,
		}},
	} {
		kind := reflect.TypeOf(test.layout)
		got := wireOffsets(kind)
		for name, want := range test.fields {
			if got[name] != want {
				t.Errorf("%s.%s is at %d, want %d", kind.Name(), name, got[name], want)
			}
		}
		if size := len(Marshal(test.layout)); size != test.bytes {
			t.Errorf("%s has %d bytes, want %d", kind.Name(), size, test.bytes)
		}
	}
}

func wireOffsets(kind reflect.Type) offsets {
	found, at := offsets{}, 0
	for field := range kind.Fields() {
		found[field.Name] = at
		at += binary.Size(reflect.Zero(field.Type).Interface())
	}
	return found
}

// Bytes hands out an entry's own memory, so Go must put no padding in it.
func TestQueueEntriesHaveNoPadding(t *testing.T) {
	if command, completion := unsafe.Sizeof(Command{}), unsafe.Sizeof(Completion{}); command != CommandBytes || completion != CompletionBytes {
		t.Errorf("a command has %d bytes in memory, and a completion %d", command, completion)
	}
}

func TestFormatIndexHasSixBitsOnlyBeyondSixteenFormats(t *testing.T) {
	ns := IdentifyNamespace{FLBAS: 0b010_0001}
	ns.LBAF[1].LBADS, ns.LBAF[17].LBADS = 9, 12
	for formats, want := range map[uint8]uint8{16: 9, 18: 12} {
		ns.NLBAF = formats - 1
		if got := ns.Format().LBADS; got != want {
			t.Errorf("with %d formats LBADS is %d, want %d", formats, got, want)
		}
	}
}
