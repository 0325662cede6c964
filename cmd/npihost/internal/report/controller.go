package report

import (
	"context"
	"fmt"

	"github.com/google/uuid"

	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/nvme"
)

// Identity describes a controller and its namespaces.
type Identity struct {
	Model            string      `json:"model"`
	Serial           string      `json:"serial"`
	Firmware         string      `json:"firmware"`
	NQN              string      `json:"nqn"`
	Version          string      `json:"version"`
	MaxQueues        int         `json:"max_queues"`
	MaxDepth         int         `json:"max_depth"`
	MaxTransferBytes int         `json:"max_transfer_bytes"`
	Features         []string    `json:"features"`
	Namespaces       []Namespace `json:"namespaces"`
}

// Namespace is part of an Identity.
type Namespace struct {
	ID         uint32    `json:"nsid"`
	UUID       uuid.UUID `json:"uuid"`
	Bytes      int64     `json:"bytes"`
	Blocks     uint64    `json:"blocks"`
	BlockBytes int       `json:"block_bytes"`
	ReadOnly   bool      `json:"read_only"`
}

// Identify describes a controller with one namespace or, for ID 0, all.
func Identify(ctx context.Context, c *host.Controller, nsid uint32) (r Identity, err error) {
	id := c.Identity()
	r = Identity{
		Model: nvme.Text(id.MN[:]), Serial: nvme.Text(id.SN[:]), Firmware: nvme.Text(id.FR[:]), NQN: nvme.Text(id.SUBNQN[:]),
		Version:   fmt.Sprintf("%d.%d", id.VER>>16, id.VER>>8&0xff),
		MaxQueues: c.MaxQueues(), MaxDepth: c.MaxDepth(), MaxTransferBytes: c.MaxTransferBytes(),
		Features: namesOf(
			flag{"compare", id.ONCS&nvme.ONCSCompare != 0},
			flag{"dataset-management", id.ONCS&nvme.ONCSDatasetManagement != 0},
			flag{"write-zeroes", id.ONCS&nvme.ONCSWriteZeroes != 0},
			flag{"verify", id.ONCS&nvme.ONCSVerify != 0},
			flag{"copy", id.ONCS&nvme.ONCSCopy != 0},
			flag{"write-cache", id.VWC&1 != 0},
			flag{"sgl", id.SGLS&3 != 0},
			flag{"shadow-doorbells", id.OACS&nvme.OACSDoorbellBuffer != 0}),
		Namespaces: []Namespace{},
	}
	ids := []uint32{nsid}
	if nsid == 0 {
		if ids, err = c.ActiveNamespaces(ctx); err != nil {
			return r, err
		}
	}
	for _, nsid := range ids {
		ns, err := c.Namespace(ctx, nsid)
		if err != nil {
			return r, err
		}
		r.Namespaces = append(r.Namespaces, Namespace{ns.ID, ns.UUID, ns.Bytes(), ns.Blocks, ns.BlockBytes, ns.ReadOnly})
	}
	return r, nil
}

func (r Identity) rows() []row {
	rows := []row{
		{"Model", r.Model}, {"Serial", r.Serial}, {"Firmware", r.Firmware}, {"NQN", r.NQN}, {"NVMe version", r.Version},
		{"I/O queues", fmt.Sprintf("%d, of up to %d commands", r.MaxQueues, r.MaxDepth)},
		{"Largest transfer", Bytes(float64(r.MaxTransferBytes))},
		{"Features", list(r.Features)},
		{"Namespaces", len(r.Namespaces)},
	}
	for _, ns := range r.Namespaces {
		size := fmt.Sprintf("%s (%d blocks of %d bytes)", Bytes(float64(ns.Bytes)), ns.Blocks, ns.BlockBytes)
		if ns.ReadOnly {
			size += ", read-only"
		}
		rows = append(rows, row{}, row{"Namespace", ns.ID}, row{"UUID", ns.UUID}, row{"Size", size})
	}
	return rows
}

// Health is the SMART log.
type Health struct {
	Warnings          []string `json:"critical_warnings"`
	TemperatureKelvin uint16   `json:"temperature_kelvin"`
	AvailableSpare    uint8    `json:"available_spare_percent"`
	PercentageUsed    uint8    `json:"percentage_used"`
	DataUnitsRead     uint64   `json:"data_units_read"`
	DataUnitsWritten  uint64   `json:"data_units_written"`
	HostReads         uint64   `json:"host_reads"`
	HostWrites        uint64   `json:"host_writes"`
	BusyMinutes       uint64   `json:"busy_minutes"`
	PowerCycles       uint64   `json:"power_cycles"`
	PowerOnHours      uint64   `json:"power_on_hours"`
	UnsafeShutdowns   uint64   `json:"unsafe_shutdowns"`
	MediaErrors       uint64   `json:"media_errors"`
	ErrorLogEntries   uint64   `json:"error_log_entries"`
}

// HealthOf decodes a SMART log.
func HealthOf(log *nvme.SMARTLog) Health {
	var warnings []flag
	for bit, name := range []string{"spare", "temperature", "reliability", "read-only", "memory-backup", "persistent-memory"} {
		warnings = append(warnings, flag{name, log.CriticalWarning>>bit&1 != 0})
	}
	return Health{
		Warnings: namesOf(warnings...), TemperatureKelvin: log.TemperatureKelvin,
		AvailableSpare: log.AvailableSpare, PercentageUsed: log.PercentageUsed,
		DataUnitsRead: log.DataUnitsRead.Uint64(), DataUnitsWritten: log.DataUnitsWritten.Uint64(),
		HostReads: log.HostReads.Uint64(), HostWrites: log.HostWrites.Uint64(),
		BusyMinutes: log.BusyMinutes.Uint64(), PowerCycles: log.PowerCycles.Uint64(), PowerOnHours: log.PowerOnHours.Uint64(),
		UnsafeShutdowns: log.UnsafeShutdowns.Uint64(), MediaErrors: log.MediaErrors.Uint64(), ErrorLogEntries: log.ErrorLogEntries.Uint64(),
	}
}

func (h Health) rows() []row {
	const zeroCelsius, unitBytes = 273, 512_000
	temperature := "not reported"
	if h.TemperatureKelvin != 0 {
		temperature = fmt.Sprintf("%d °C", int(h.TemperatureKelvin)-zeroCelsius)
	}
	units := func(n uint64) string { return fmt.Sprintf("%d (%s)", n, Bytes(float64(n)*unitBytes)) }
	return []row{
		{"Critical warnings", list(h.Warnings)}, {"Temperature", temperature},
		{"Available spare", fmt.Sprintf("%d%%", h.AvailableSpare)}, {"Life used", fmt.Sprintf("%d%%", h.PercentageUsed)},
		{"Data units read", units(h.DataUnitsRead)}, {"Data units written", units(h.DataUnitsWritten)},
		{"Read commands", h.HostReads}, {"Write commands", h.HostWrites}, {"Busy minutes", h.BusyMinutes},
		{"Power cycles", h.PowerCycles}, {"Power-on hours", h.PowerOnHours}, {"Unsafe shutdowns", h.UnsafeShutdowns},
		{"Media errors", h.MediaErrors}, {"Error log entries", h.ErrorLogEntries},
	}
}
