package logqueue

import (
	"bufio"
	"fmt"
	"io"
	"strings"
	"testing"
	"time"
)

func TestStalledOutputCostsLinesAndNoTime(t *testing.T) {
	for name, padding := range map[string]string{"many lines": "", "long lines": strings.Repeat(" ", 4096)} {
		t.Run(name, func(t *testing.T) {
			reader, writer := io.Pipe()
			defer time.AfterFunc(time.Minute, func() { reader.Close() }).Stop()
			q := New(writer)
			q.OnLoss(func(lines uint64) { fmt.Fprintln(q, "lost", lines) })
			const total = 2 * maxLines
			for i := range total {
				fmt.Fprintln(q, i, padding)
			}
			q.Flush(time.Millisecond)
			if queued := q.bytes.Load(); queued > maxBytes || q.Dropped() == 0 {
				t.Fatalf("%d bytes are queued, and %d lines dropped", queued, q.Dropped())
			}
			kept, lines := 0, bufio.NewScanner(reader)
			for lines.Scan() && !strings.HasPrefix(lines.Text(), "lost") {
				kept++
			}
			if want := fmt.Sprint("lost ", total-kept); lines.Text() != want {
				t.Errorf("the report is %q, want %q", lines.Text(), want)
			}
		})
	}
}

func TestFlushWaitsForTheOutput(t *testing.T) {
	var output strings.Builder
	q := New(&output)
	fmt.Fprint(q, "last words")
	if q.Flush(time.Minute); output.String() != "last words" {
		t.Errorf("the output has %q", output.String())
	}
}
