package metrics

import (
	"io"
	"maps"
	"net"
	"slices"
	"strconv"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/npid-project/npid/bdev"
)

// textChunkBytes is the size past which a family's text continues in a new buffer, so that none is ever copied to grow.
const textChunkBytes = 64 << 10

var labelEscaper = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`)

// bucketLabels are the values of a latency histogram's label le.
var bucketLabels = func() (labels [bdev.LatencyBuckets]string) {
	for i := range labels {
		labels[i] = strconv.FormatFloat(bdev.LatencyBound(i).Seconds(), 'g', -1, 64)
	}
	labels[len(labels)-1] = "+Inf"
	return labels
}()

// textSink writes Prometheus's text format. The client library builds, checks and sorts a tree of objects
// for each series first, which takes seconds for thousands of volumes.
type textSink struct {
	families map[*family]*familyText
	labels   []byte // of the series being written, without the closing brace
}

type familyText struct {
	full net.Buffers
	last []byte
}

// begin makes labels ready, and returns where the family's lines go.
func (t *textSink) begin(f *family, kind string, values []string) *familyText {
	text := t.families[f]
	switch {
	case text == nil:
		text = &familyText{last: []byte("# HELP " + f.name + " " + f.help + "\n# TYPE " + f.name + " " + kind + "\n")}
		t.families[f] = text
	case len(text.last) > textChunkBytes:
		text.full, text.last = append(text.full, text.last), make([]byte, 0, textChunkBytes+textChunkBytes/8)
	}
	t.labels = t.labels[:0]
	opening := byte('{')
	for _, i := range f.labelOrder {
		t.labels = append(append(append(t.labels, opening), f.labels[i]...), `="`...)
		t.labels = append(append(t.labels, labelEscaper.Replace(values[i])...), '"')
		opening = ','
	}
	return text
}

func (t *textSink) line(text *familyText, name, suffix, bucket string, value float64) {
	b := append(append(append(text.last, name...), suffix...), t.labels...)
	if bucket != "" {
		b = append(append(append(b, `,le="`...), bucket...), '"')
	}
	if len(t.labels) > 0 {
		b = append(b, '}')
	}
	text.last = append(strconv.AppendFloat(append(b, ' '), value, 'g', -1, 64), '\n')
}

func (t *textSink) value(f *family, kind prometheus.ValueType, value float64, labels []string) {
	name := "gauge"
	if kind == prometheus.CounterValue {
		name = "counter"
	}
	t.line(t.begin(f, name, labels), f.name, "", "", value)
}

func (t *textSink) latency(f *family, stats *bdev.OperationStats, withBuckets bool, labels []string) {
	var text *familyText
	if withBuckets {
		text = t.begin(f, "histogram", labels)
		below := uint64(0)
		for bucket, count := range stats.Latency {
			if below += count; bucket == len(stats.Latency)-1 {
				below = stats.Commands
			}
			t.line(text, f.name, "_bucket", bucketLabels[bucket], float64(below))
		}
	} else {
		text = t.begin(f, "summary", labels)
	}
	t.line(text, f.name, "_sum", "", stats.Time.Seconds())
	t.line(text, f.name, "_count", "", float64(stats.Commands))
}

func (t *textSink) writeTo(w io.Writer) error {
	for _, f := range slices.SortedFunc(maps.Keys(t.families), func(a, b *family) int { return strings.Compare(a.name, b.name) }) {
		text := t.families[f]
		text.full = append(text.full, text.last)
		if _, err := text.full.WriteTo(w); err != nil {
			return err
		}
	}
	return nil
}
