package main

import (
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
)

// result is a row's outcome. A rate that was not measured is null.
type result struct {
	Name       string    `json:"name"`
	NpidIOPS   *float64  `json:"npid_iops"`
	SPDKIOPS   *float64  `json:"spdk_iops"`
	FloorIOPS  *float64  `json:"floor_iops"`
	Contenders []figures `json:"contenders"` // npid comes first

	ioBytes int
}

func (r *result) add(f figures) {
	r.Contenders = append(r.Contenders, f)
	switch f.Name {
	case nameNpid:
		r.NpidIOPS = &f.IOPS
	case nameSPDK:
		r.SPDKIOPS = &f.IOPS
	case nameFloor:
		r.FloorIOPS = &f.IOPS
	}
}

func writeJSON(w io.Writer, results []result) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(results)
}

func writeTable(w io.Writer, results []result) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "ROW\tWHO\tIOPS\tRANGE\tMiB/s\tNPID÷: IOPS\tP99\tBUSY/IO\tMEAN µs\tP50\tP99\tP99.9\t"+
		"BUSY\tµs/IO\tTRAPS/IO\tIRQS/IO\tCALLS/IO\tEPOLLS/IO\tLOAD BUSY\tCPU\tRSS MiB\t")
	for _, r := range results {
		name := r.Name
		for _, f := range r.Contenders {
			cells, note := strings.Repeat("\t", 17), ""
			if r.ioBytes > 0 {
				cells = f.ioCells(r.ioBytes)
			}
			if f.LoadLimited {
				note = "the load is a limit"
			} else if f.ScrapeMB > 0 {
				note = fmt.Sprintf("%.1f MB, %.2f CPU-seconds", f.ScrapeMB, f.ScrapeCPU)
			}
			if f.ResidentMiB > 0 {
				cells += fmt.Sprintf("%.2f%%\t%.0f", f.CPU, f.ResidentMiB)
			} else {
				cells += "-\t-"
			}
			fmt.Fprintf(table, "%s\t%s\t%s\t%s\n", name, f.Name, cells, note)
			name = ""
		}
	}
	return table.Flush()
}

func (f *figures) ioCells(ioBytes int) string {
	paired, calls := "\t\t", "-\t-"
	if f.Paired != nil {
		paired = fmt.Sprintf("%.2fx\t%.2fx\t%.2fx", f.Paired.IOPS, f.Paired.P99, f.Paired.BusyPerIO)
	}
	if f.Syscalls != nil {
		calls = fmt.Sprintf("%.2f\t%.2f", *f.Syscalls, *f.Polls)
	}
	return fmt.Sprintf("%s\t%s-%s\t%.0f\t%s\t%.1f\t%.1f\t%.0f\t%.0f\t%.0f%%\t%.2f\t%.3f\t%.2f\t%s\t%.0f%%\t",
		thousands(f.IOPS), thousands(f.MinIOPS), thousands(f.MaxIOPS), f.IOPS*float64(ioBytes)/(1<<20), paired,
		f.Mean, f.P50, f.P99, f.P999, f.Busy, f.BusyPerIO, f.Traps, f.Interrupts, calls, f.LoadBusy)
}

func thousands(iops float64) string {
	if iops < 99_950 {
		return fmt.Sprintf("%.1fk", iops/1000)
	}
	return fmt.Sprintf("%.0fk", iops/1000)
}
