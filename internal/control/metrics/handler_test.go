package metrics

import (
	"compress/gzip"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	"github.com/npid-project/npid/bdev"
	"github.com/npid-project/npid/bdev/remote"
	"github.com/npid-project/npid/internal/control/datapath"
)

// manyVolumes has enough series to fill several chunks, and a label that needs escaping.
func manyVolumes() *Registry {
	device := Device{Name: "pf0", State: "active"}
	for i := range 50 {
		v := Volume{ID: fmt.Sprintf("%036d", i), State: "online", Bytes: 1 << 40, Commands: new(bdev.Stats)}
		v.Commands[0] = bdev.OperationStats{Commands: 1234567, Time: 1500 * time.Millisecond}
		v.Commands[0].Latency[3], v.Commands[0].Latency[bdev.LatencyBuckets-1] = 1234560, 7
		v.Fabric.Paths = []remote.PathStatus{{Endpoint: remote.Endpoint{Address: "a\"b\\c\nd\xff"}, State: remote.PathLive}}
		device.Volumes = append(device.Volumes, v)
	}
	return New(func() []Device { return []Device{device} }, func() []datapath.PollerStats { return make([]datapath.PollerStats, 2) })
}

func get(r *Registry, query string, header http.Header) *httptest.ResponseRecorder {
	request, response := httptest.NewRequest(http.MethodGet, "/metrics?"+query, nil), httptest.NewRecorder()
	request.Header = header
	r.Handler(log.Default(), true).ServeHTTP(response, request)
	return response
}

func ownLines(text string) []string {
	lines := slices.DeleteFunc(strings.Split(text, "\n"), func(line string) bool { return !strings.Contains(line, "npid_") })
	slices.Sort(lines)
	return lines
}

func TestTextIsWhatTheLibraryWouldWrite(t *testing.T) {
	r := manyVolumes()
	for _, detail := range []string{"full", "brief"} {
		families, err := r.gatherer(detail == "brief").Gather()
		var want strings.Builder
		for i := 0; err == nil && i < len(families); i++ {
			_, err = expfmt.MetricFamilyToText(&want, families[i])
		}
		if err != nil {
			t.Fatal(err)
		}
		got := get(r, "detail="+detail, nil).Body.String()
		if !slices.Equal(ownLines(got), ownLines(want.String())) {
			t.Errorf("%s: got\n%s\nwant\n%s", detail, got, &want)
		}
		parser := expfmt.NewTextParser(model.LegacyValidation)
		if parsed, err := parser.TextToMetricFamilies(strings.NewReader(got)); err != nil || len(parsed) != len(families) {
			t.Errorf("%s: %d families of %d parse: %v", detail, len(parsed), len(families), err)
		}
	}
}

func TestBriefScrapeIsUnderAThird(t *testing.T) {
	r := manyVolumes()
	size := func(query string) int { return len(strings.Join(ownLines(get(r, query, nil).Body.String()), "\n")) }
	if full, brief := size(""), size("detail=brief"); 3*brief > full {
		t.Errorf("brief has %d bytes, and full %d", brief, full)
	}
	if code := get(r, "detail=short", nil).Code; code != http.StatusBadRequest {
		t.Errorf("an unknown detail got status %d", code)
	}
}

func TestScraperChoosesFormatAndCompression(t *testing.T) {
	r := manyVolumes()
	unpacker, err := gzip.NewReader(get(r, "", http.Header{"Accept-Encoding": {"br, gzip"}}).Body)
	if err != nil {
		t.Fatal(err)
	}
	if text, err := io.ReadAll(unpacker); err != nil || !strings.Contains(string(text), "\nnpid_volumes 50\n") {
		t.Errorf("unpacked %d bytes: %v", len(text), err)
	}
	response := get(r, "", http.Header{"Accept": {string(expfmt.NewFormat(expfmt.TypeProtoDelim))}})
	if expfmt.ResponseFormat(response.Header()).FormatType() != expfmt.TypeProtoDelim || !strings.Contains(response.Body.String(), "npid_volume_state") {
		t.Errorf("asked for protobuf, and got %v", response.Header())
	}
}
