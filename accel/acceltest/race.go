//go:build race

package acceltest

const raceDetector = true
