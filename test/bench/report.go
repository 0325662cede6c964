package main

import (
	"encoding/json"
	"fmt"
	"io"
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
	fmt.Fprintln(table, "ROW\tWHO\tIOPS\tRANGE\tMiB/s\tNPID IS\tMEAN µs\tP50\tP99\tP99.9\tBUSY\tµs/IO\tLOAD BUSY\tRSS MiB")
	for _, r := range results {
		for i, f := range r.Contenders {
			name, advantage, resident := r.Name, "", "-"
			if i > 0 {
				name, advantage = "", fmt.Sprintf("%.2fx", ratio(r.Contenders[0].IOPS, f.IOPS))
			}
			if f.ResidentMiB > 0 {
				resident = fmt.Sprintf("%.0f", f.ResidentMiB)
			}
			if r.ioBytes == 0 {
				fmt.Fprintf(table, "%s\t%s\t\t\t\t\t\t\t\t\t%.2f%%\t\t\t%s\n", name, f.Name, f.Busy, resident)
				continue
			}
			fmt.Fprintf(table, "%s\t%s\t%s\t%s-%s\t%.0f\t%s\t%.1f\t%.1f\t%.0f\t%.0f\t%.0f%%\t%.2f\t%.0f%%\t%s\n",
				name, f.Name, thousands(f.IOPS), thousands(f.MinIOPS), thousands(f.MaxIOPS), f.IOPS*float64(r.ioBytes)/(1<<20),
				advantage, f.Mean, f.P50, f.P99, f.P999, f.Busy, f.BusyPerIO, f.LoadBusy, resident)
		}
	}
	return table.Flush()
}

func thousands(iops float64) string {
	if iops < 99_950 {
		return fmt.Sprintf("%.1fk", iops/1000)
	}
	return fmt.Sprintf("%.0fk", iops/1000)
}
