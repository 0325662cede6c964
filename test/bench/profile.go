package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"os"
	"time"
)

// saveProfile puts a CPU profile of the daemon in a new file in folder. The daemon takes whole seconds.
func (d *daemon) saveProfile(folder string, length time.Duration) error {
	client := d.metricsClient()
	defer client.CloseIdleConnections()
	response, err := client.Get(fmt.Sprint("http://npid/debug/pprof/profile?seconds=", math.Ceil(length.Seconds())))
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("profile: %s", response.Status)
	}
	file, err := os.CreateTemp(folder, "*.pprof")
	if err != nil {
		return err
	}
	_, err = io.Copy(file, response.Body)
	return errors.Join(err, file.Close())
}

// profiled makes f run while the subject is profiled, if it is to be.
func (s *subject) profiled(ctx context.Context, length time.Duration, f func() error) error {
	if s.profile == nil {
		return f()
	}
	return beside(ctx, func(context.Context) error { return s.profile(length) }, f)
}
