//go:build invariants

package accel_test

import (
	"bytes"
	"fmt"
	"strings"
	"testing"

	"github.com/npid-project/npid/accel"
)

func TestMisuseOfAPoolIsCaught(t *testing.T) {
	for name, test := range map[string]struct {
		misuse func(pool, other *accel.Pool, released []byte)
		want   string
	}{
		"second Put":      {func(pool, _ *accel.Pool, released []byte) { pool.Put(released) }, "put twice"},
		"another's pool":  {func(pool, other *accel.Pool, _ []byte) { other.Put(pool.Get(1)) }, "another pool's"},
		"write after Put": {func(pool, _ *accel.Pool, released []byte) { released[99] = 0; pool.Get(1) }, "written after Put"},
	} {
		t.Run(name, func(t *testing.T) {
			var pools [2]*accel.Pool
			for i := range pools {
				channel, err := accel.NewChannel(accel.Inline(), accel.MaxBufferBytes, nil)
				if err != nil {
					t.Fatal(err)
				}
				pools[i] = channel.Pool()
			}
			buffer := pools[0].Get(100)
			pools[0].Put(buffer)
			if bytes.Contains(buffer, []byte{0}) {
				t.Error("a late reader would still find its data")
			}
			defer func() {
				if got := fmt.Sprint(recover()); !strings.Contains(got, test.want) {
					t.Errorf("the panic is %s", got)
				}
			}()
			test.misuse(pools[0], pools[1], buffer)
		})
	}
}
