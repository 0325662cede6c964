// Package container runs the DaemonSet's commands in an empty root, as its user. It uses no container engine.
package container
