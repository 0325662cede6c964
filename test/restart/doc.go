// Package restart tests that hosts keep their disks while the daemon, as a real
// process under its supervisor, is restarted, killed, or given another accel driver.
package restart
