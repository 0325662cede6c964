//go:build system

package monitoring

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/npid-project/npid/internal/host"
	"github.com/npid-project/npid/internal/host/workload"
	"github.com/npid-project/npid/test/internal/rig"
)

const (
	alertsFile    = "../../deploy/prometheus/alerts.yaml"
	dashboardFile = "../../deploy/grafana/dashboard.json"
)

func TestMain(m *testing.M) { os.Exit(rig.Main(m)) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func run(t *testing.T, command *exec.Cmd) {
	t.Helper()
	if output, err := command.CombinedOutput(); err != nil {
		t.Errorf("%v: %v\n%s", command, err, output)
	}
}

// startPrometheus scrapes target, and returns a function that tells whether a query has data.
func startPrometheus(t *testing.T, target string) (hasData func(query string) bool) {
	t.Helper()
	folder, address := t.TempDir(), rig.FreeAddress(t)
	config := filepath.Join(folder, "prometheus.yaml")
	must(t, os.WriteFile(config, fmt.Appendf(nil, "scrape_configs: [{job_name: npid, scrape_interval: 1s, static_configs: [{targets: [%q]}]}]", target), 0o600))
	prometheus := exec.CommandContext(t.Context(), "prometheus", "--config.file", config, "--storage.tsdb.path", folder, "--web.listen-address", address)
	must(t, prometheus.Start())
	t.Cleanup(func() { _ = prometheus.Wait() })

	return func(query string) bool {
		reply, err := http.PostForm("http://"+address+"/api/v1/query", url.Values{"query": {query}})
		if err != nil {
			return false
		}
		defer reply.Body.Close()
		var body struct{ Data struct{ Result []any } }
		return json.NewDecoder(reply.Body).Decode(&body) == nil && len(body.Data.Result) > 0
	}
}

func dashboardQueries(t *testing.T) (queries []string) {
	t.Helper()
	text, err := os.ReadFile(dashboardFile)
	must(t, err)
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	must(t, json.Unmarshal(text, &dashboard))
	variables := strings.NewReplacer("$instance", ".*", "$device", ".*", "$__rate_interval", "1m")
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			queries = append(queries, variables.Replace(target.Expr))
		}
	}
	return queries
}

func metricsOfAlerts(t *testing.T) []string {
	t.Helper()
	text, err := os.ReadFile(alertsFile)
	must(t, err)
	return regexp.MustCompile(`\b(npid_\w+|up)\b(\{.*?\})?`).FindAllString(string(text), -1)
}

func wantDocumented(t *testing.T, query string) {
	t.Helper()
	reference, err := os.ReadFile("../../docs/reference/metrics.md")
	must(t, err)
	for _, name := range regexp.MustCompile(`npid_(\w+)`).FindAllStringSubmatch(query, -1) {
		if !strings.Contains(string(reference), "`"+name[1]+"`") {
			t.Errorf("the reference has no metric %s", name[0])
		}
	}
}

func TestAlertsFireWhenTheyShould(t *testing.T) {
	run(t, exec.Command("promtool", "test", "rules", filepath.Join(filepath.Dir(alertsFile), "alerts_test.yaml")))
}

func TestPrometheusHasDataForEveryQuery(t *testing.T) {
	metrics := rig.FreeAddress(t)
	target, daemon := rig.StartTarget(t, 1), rig.StartDaemon(t, rig.Options{Metrics: metrics})
	hasData := startPrometheus(t, metrics)
	device := daemon.CreateDevice(t, rig.Function(0))
	daemon.Attach(t, device, rig.Volume(target.VolumeIDs[0], target.Address))
	rig.StartLoad(t, device.GetPath(), host.Options{}, workload.VerifyOptions{Queues: 1, Depth: 1})

	scrape, err := http.Get("http://" + metrics + "/metrics")
	must(t, err)
	defer scrape.Body.Close()
	check := exec.Command("promtool", "check", "metrics")
	check.Stdin = scrape.Body
	run(t, check)

	for _, queries := range [][]string{dashboardQueries(t), metricsOfAlerts(t)} {
		if len(queries) == 0 {
			t.Error("found no queries")
		}
		for _, query := range queries {
			// These have series only during a rekey or move, or with a filtered port.
			if strings.Contains(query, "npid_volume_job_") || strings.Contains(query, "npid_port_filter_") {
				wantDocumented(t, query)
				query = "absent(" + query + ")"
			}
			rig.Eventually(t, "data for "+query, func() bool { return hasData(query) })
		}
	}
}
