// Package monitoring tests the metrics, alerts and dashboard with a real Prometheus.
//
// Its tests have the build tag "system".
package monitoring
