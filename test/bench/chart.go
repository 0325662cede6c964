package main

import (
	"fmt"
	"strings"
)

// The chart's geometry, in pixels.
const (
	chartWidth  = 840
	chartTop    = 44
	chartMargin = 12
	barsLeft    = 270
	longestBar  = 420
	barPitch    = 17
	rowGap      = 14
)

var barColors = map[string]string{nameNpid: "#1f6feb", nameSPDK: "#d9822b", nameFloor: "#afb8c1", nameBaseline: "#8250df"}

// chart draws the rows that have a rate to compare, as SVG. Each has its own scale, from zero.
func chart(results []result) string {
	var body strings.Builder
	y := chartTop
	for _, r := range results {
		if r.ioBytes == 0 || r.FloorIOPS == nil && r.SPDKIOPS == nil {
			continue
		}
		var fastest float64
		for _, f := range r.Contenders {
			fastest = max(fastest, f.MaxIOPS)
		}
		x := func(iops float64) float64 { return barsLeft + longestBar*ratio(iops, fastest) }
		fmt.Fprintf(&body, `<text x="%d" y="%d" font-weight="bold">%s</text>`+"\n", chartMargin, y+11, r.Name)
		for _, f := range r.Contenders {
			label := thousands(f.IOPS)
			if f.Name == nameSPDK {
				label += fmt.Sprintf("; npid is %.2fx", f.Paired.IOPS)
			}
			fmt.Fprintf(&body, `<text x="%d" y="%d" text-anchor="end">%s</text>`, barsLeft-6, y+11, f.Name)
			fmt.Fprintf(&body, `<rect x="%d" y="%d" width="%.0f" height="14" fill="%s"/>`, barsLeft, y, x(f.IOPS)-barsLeft, barColors[f.Name])
			fmt.Fprintf(&body, `<path d="M%.0f %dH%.0f" stroke="#24292f"/>`, x(f.MinIOPS), y+7, x(f.MaxIOPS))
			fmt.Fprintf(&body, `<text x="%.0f" y="%d">%s</text>`+"\n", x(f.MaxIOPS)+6, y+11, label)
			y += barPitch
		}
		y += rowGap
	}
	return fmt.Sprintf(`<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="12" fill="#24292f">
<rect width="100%%" height="100%%" fill="#fff"/>
<text x="%d" y="24" font-size="14">IOPS on one core, with AES-256-XTS and both digests. Bars are medians, lines are ranges.</text>
%s</svg>
`, chartWidth, y, chartMargin, body.String())
}
