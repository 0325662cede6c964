package conformance

import (
	"bytes"
	"math/rand/v2"
	"os"
	"sync"
	"testing"

	"github.com/npid-project/npid/internal/host/hosttest"
	"github.com/npid-project/npid/internal/windowfile"
)

var windowWay = []hosttest.Way{hosttest.Window}

func (o offender) openBell() *os.File {
	bell, err := os.OpenFile(o.drive.Path+windowfile.BellSuffix, os.O_WRONLY, 0)
	o.must(err)
	o.Cleanup(func() { _ = bell.Close() })
	return bell
}

func TestContainGarbageInTheWindow(t *testing.T) {
	contain(t, windowWay, func(o offender) {
		o.stall(8, o.alloc(8*page))
		_, file := o.c.Memory()
		bell, source := o.openBell(), rand.NewChaCha8([32]byte{})
		garbage := make([]byte, windowfile.ControlBytes+16*page)
		for range rounds(20) {
			_, _ = source.Read(garbage)
			_, err := file.WriteAt(garbage, 0)
			o.must(err)
			_, err = bell.Write(garbage[:1024])
			o.must(err)
			o.drive.Gate.Release()
			o.neighbourAdvances()
		}
		o.must(bell.Close())
		o.attach()
	})
}

func TestContainAFloodOnTheBell(t *testing.T) {
	contain(t, windowWay, func(o offender) {
		o.works()
		bell := o.openBell()
		var flooding sync.WaitGroup
		defer flooding.Wait()
		defer bell.Close()
		flooding.Go(func() {
			for batch, err := bytes.Repeat([]byte{0, 1, 2, 3, windowfile.BellRequest}, 800), error(nil); err == nil; {
				_, err = bell.Write(batch)
			}
		})
		for range 5 {
			o.neighbourAdvances()
		}
	})
}
