package main

import (
	"bytes"
	"encoding/json"
	"encoding/xml"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/npid-project/npid/tcp/pdu"
)

func TestScore(t *testing.T) {
	w := &workload{until: 2 * time.Second, measured: 1000}
	for i := 1000; i > 0; i-- {
		w.latencies = append(w.latencies, time.Duration(2*i))
	}
	var got sample
	got.score(w)
	if want := (sample{iops: 500, mean: 1001, p50: 1000, p99: 1980, p999: 1998}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestSummarize(t *testing.T) {
	var samples []sample
	for _, n := range []int{9, 1, 4, 2} {
		samples = append(samples, sample{
			iops: float64(1000 * n), p99: time.Duration(n) * time.Microsecond, residentBytes: n << 20,
			completed: 1000, elapsed: 10 * time.Millisecond, busy: time.Duration(n) * time.Millisecond, loadBusy: time.Millisecond,
		})
	}
	want := figures{Name: "x", IOPS: 3000, MinIOPS: 1000, MaxIOPS: 9000, P99: 3, Busy: 40, BusyPerIO: 4, LoadBusy: 10, ResidentMiB: 9}
	if got := summarize("x", samples); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestRatiosArePaired(t *testing.T) {
	// The ratio of the medians would be 1.
	ours, theirs := []sample{{iops: 2}, {iops: 4}, {iops: 8}}, []sample{{iops: 1}, {iops: 16}, {iops: 4}}
	if got := compare(ours, theirs).IOPS; got != 2 {
		t.Errorf("got %v, want 2", got)
	}
}

func TestReports(t *testing.T) {
	r := result{Name: "row", ioBytes: 4096}
	r.add(figures{Name: nameNpid, IOPS: 300e3, MinIOPS: 90e3, MaxIOPS: 400e3})
	r.add(figures{Name: nameSPDK, IOPS: 200e3, Paired: &ratios{IOPS: 1.5}, LoadLimited: true})
	results := []result{r}
	var table, document bytes.Buffer
	if writeTable(&table, results) != nil || writeJSON(&document, results) != nil {
		t.Fatal("cannot write to memory")
	}
	drawing := chart(results)
	for text, wanted := range map[string][]string{
		table.String():    {"90.0k-400k", "1172", "1.50x", "the load is a limit"},
		document.String(): {`"npid_iops": 300000`, `"spdk_iops": 200000`, `"floor_iops": null`},
		drawing:           {"npid is 1.50x", `width="315"`, `width="210"`},
	} {
		for _, want := range wanted {
			if !strings.Contains(text, want) {
				t.Errorf("no %q in\n%s", want, text)
			}
		}
	}
	if err := xml.Unmarshal([]byte(drawing), new(struct{})); err != nil {
		t.Errorf("the chart is not XML: %v", err)
	}
}

func TestWrongDataEndsARun(t *testing.T) {
	for name, damage := range map[string]func(data []byte, lba uint64){
		"":            func([]byte, uint64) {},
		"wrong block": func(data []byte, lba uint64) { stamp(data, lba+1) },
		"wrong byte":  func(data []byte, _ uint64) { data[blockBytes-1]++ },
	} {
		s := shape{ioBytes: blockBytes, depth: 1}
		w := newWorkload(s, plain64, nil, make([]byte, s.memoryBytes()))
		w.begin(0, time.Second)
		for range sampleInterval {
			w.issue(0, 0)
			read := w.slots[0]
			copy(read.data, filler)
			stamp(read.data, read.lba)
			damage(read.data, read.lba)
			w.complete(0, nil, 0)
		}
		if (w.err == nil) != (name == "") {
			t.Errorf("damage %q: %v", name, w.err)
		}
	}
}

func TestVolumeCheck(t *testing.T) {
	const lba = 7
	block := bytes.Clone(filler)
	stamp(block, lba|writtenBit)
	plaintext := bytes.Clone(block)
	first, step := plain64.tweaks(lba)
	volumeKey.Encrypt(block, block, blockBytes, first, step)
	for want, write := range map[string]func(*volume){
		"":               func(v *volume) { v.write(lba*blockBytes, block, pdu.Digest(block)) },
		"wrong digest":   func(v *volume) { v.write(lba*blockBytes, block, pdu.Digest(block)+1) },
		"wrong contents": func(v *volume) { v.write(lba*blockBytes, plaintext, pdu.Digest(plaintext)) },
		"lost":           func(*volume) {},
	} {
		v := newVolume()
		write(v)
		err := v.check(plain64, &[volumeBlocks]bool{lba: true})
		if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

// TestEveryRowRuns asserts no speed. It runs the benchmark as a program, since that confines its whole process.
func TestEveryRowRuns(t *testing.T) {
	if testing.Short() || runtime.NumCPU() < 2 {
		t.Skip("builds and runs the programs, on two CPUs")
	}
	drawing := filepath.Join(t.TempDir(), "chart.svg")
	command := exec.Command("go", "run", ".", "--host-network", "--shrink", "16", "--json", "--runs", "1", "--duration", "5ms", "--chart", drawing)
	var log bytes.Buffer
	command.Stderr = &log
	output, err := command.Output()
	var results []result
	if err != nil || json.Unmarshal(output, &results) != nil || len(results) != len(rows) {
		t.Fatalf("%v\n%s\n%s", err, output, &log)
	}
	for i, r := range results {
		if r.Name != rows[i].name || r.NpidIOPS == nil || r.SPDKIOPS != nil || r.Contenders[0].ResidentMiB == 0 {
			t.Errorf("row %d is %+v", i, r)
		}
	}
	if svg, _ := os.ReadFile(drawing); !bytes.Contains(svg, []byte(rows[0].name)) {
		t.Errorf("the chart is %q", svg)
	}
}

func TestBadArguments(t *testing.T) {
	for _, arguments := range []string{"--rows nothing", "--rows (", "--runs 0", "--duration 0s", "stray"} {
		if run(t.Context(), strings.Fields(arguments), io.Discard, io.Discard) == nil {
			t.Errorf("%q was accepted", arguments)
		}
	}
}
