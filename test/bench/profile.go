package main

import (
	"errors"
	"fmt"
	"math"
	"os"
	"time"
)

// saveProfile puts a CPU profile of the daemon in a new file in folder. The daemon takes whole seconds.
func (d *daemon) saveProfile(folder string, length time.Duration) error {
	file, err := os.CreateTemp(folder, "*.pprof")
	if err != nil {
		return err
	}
	client := d.metricsClient()
	defer client.CloseIdleConnections()
	_, err = download(file, client, "/debug/pprof/profile", fmt.Sprint("seconds=", math.Ceil(length.Seconds())))
	return errors.Join(err, file.Close())
}
