package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"time"
)

const (
	scrapedDevices   = 250
	volumesPerDevice = 16
)

func (d *daemon) metricsClient() *http.Client {
	return &http.Client{Transport: &http.Transport{DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", d.metricsPath())
	}}}
}

func scrape(client *http.Client, query string) (bytes int64, err error) {
	return download(io.Discard, client, "/metrics", query)
}

// download asks for gzip as Prometheus does, and spares the load's CPU the unpacking. npid compresses nothing on a Unix socket.
func download(to io.Writer, client *http.Client, path, query string) (bytes int64, err error) {
	response, err := client.Do(&http.Request{
		URL: &url.URL{Scheme: "http", Host: "npid", Path: path, RawQuery: query}, Header: http.Header{"Accept-Encoding": {"gzip"}},
	})
	if err != nil {
		return 0, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return 0, fmt.Errorf("%s: %s", path, response.Status)
	}
	return io.Copy(to, response.Body)
}

// scrapeManyVolumes measures the size and the CPU time of one scrape.
func (b *bench) scrapeManyVolumes(ctx context.Context, _ shape) (contenders []contender, err error) {
	plan := deployment{pollerCPUs: b.cpus.subject, extraVolumes: volumesPerDevice - 1}
	for range b.shrunk(scrapedDevices) {
		plan.exports = append(plan.exports, b.load.target.addSubsystem(subsystem{namespaces: volumesPerDevice}).exports()...)
	}
	d, err := b.startDaemon(ctx, b.program, plan, &b.undo)
	if err != nil {
		return nil, err
	}
	contenders = []contender{d.scraper(nameNpid, ""), d.scraper("brief", "detail=brief")}
	if b.baseline != "" {
		if d, err = b.startDaemon(ctx, b.baseline, plan, &b.undo); err != nil {
			return nil, err
		}
		contenders = append(contenders, d.scraper(nameBaseline, ""))
	}
	return contenders, nil
}

func (d *daemon) scraper(name, query string) contender {
	return contender{name: name, measure: func(context.Context) (sample, error) {
		client := d.metricsClient()
		defer client.CloseIdleConnections()
		return d.observe(func(s *sample) (err error) {
			s.scrapeBytes, err = scrape(client, query)
			return err
		})
	}}
}

// observe notes all the CPU time that the process uses during f, and its memory afterwards.
func (p *process) observe(f func(*sample) error) (s sample, err error) {
	before, errBefore := p.cpuTime()
	start := time.Now()
	err = f(&s)
	after, errAfter := p.cpuTime()
	s.elapsed, s.cpu = time.Since(start), after-before
	resident, errResident := p.residentBytes()
	s.residentBytes = resident
	return s, errors.Join(err, errBefore, errAfter, errResident)
}
