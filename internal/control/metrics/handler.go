package metrics

import (
	"compress/gzip"
	"io"
	"net/http"
	"slices"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/prometheus/common/expfmt"
)

const maxScrapes = 4

// Handler answers scrapes. With the parameter detail=brief, it shows fewer series for each volume.
func (r *Registry) Handler(errorLog promhttp.Logger, compress bool) http.Handler {
	running := make(chan struct{}, maxScrapes)
	return http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		detail := request.URL.Query().Get("detail")
		if !slices.Contains([]string{"", "full", "brief"}, detail) {
			http.Error(w, "detail must be full or brief", http.StatusBadRequest)
			return
		}
		select {
		case running <- struct{}{}:
			defer func() { <-running }()
		default:
			http.Error(w, "too many scrapes at once; try again later", http.StatusServiceUnavailable)
			return
		}
		format := expfmt.NegotiateAccept(request.Header, expfmt.DefaultAcceptedFormats()...)
		if format.FormatType() != expfmt.TypeTextPlain {
			options := promhttp.HandlerOpts{ErrorLog: errorLog, ErrorHandling: promhttp.ContinueOnError, DisableCompression: !compress}
			promhttp.HandlerFor(r.gatherer(detail == "brief"), options).ServeHTTP(w, request)
			return
		}
		w.Header().Set("Content-Type", string(format))
		var body io.Writer = w
		if compress && acceptsGzip(request) {
			w.Header().Set("Content-Encoding", "gzip")
			packer, _ := gzip.NewWriterLevel(w, gzip.BestSpeed) // The level is valid.
			defer packer.Close()
			body = packer
		}
		if err := r.writeText(body, detail == "brief", errorLog); err != nil {
			errorLog.Println("send metrics:", err)
		}
	})
}

func acceptsGzip(request *http.Request) bool {
	return slices.ContainsFunc(strings.Split(request.Header.Get("Accept-Encoding"), ","), func(name string) bool {
		return strings.TrimSpace(name) == "gzip"
	})
}

// gatherer has every series as the client library's objects.
func (r *Registry) gatherer(brief bool) prometheus.Gatherer {
	data := prometheus.NewRegistry()
	data.MustRegister(collector(func(s scrape) { r.dataPath(scrape{s.sink, brief}) }))
	return prometheus.Gatherers{r.few, data}
}

func (r *Registry) writeText(w io.Writer, brief bool, errorLog promhttp.Logger) error {
	families, err := r.few.Gather()
	if err != nil {
		errorLog.Println("gather metrics:", err) // The others are still worth having.
	}
	for _, family := range families {
		if _, err := expfmt.MetricFamilyToText(w, family); err != nil {
			return err
		}
	}
	text := &textSink{families: map[*family]*familyText{}}
	r.dataPath(scrape{text, brief})
	return text.writeTo(w)
}
