package xts_test

import (
	"testing"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/accel/acceltest"
	"github.com/npid-project/npid/accel/xts"
)

func TestKernelsEqualTheOracleForAnyCutOfABlock(t *testing.T) {
	xts.WithEachImplementation(t, func(t *testing.T) { acceltest.Run(t, accel.Inline()) })
}
