package stack

import (
	"bytes"
	"reflect"
	"slices"
	"testing"

	"github.com/npid-project/npid/accel"
	"github.com/npid-project/npid/nvme"
)

// recorder is the inline driver, noting the steps of each sequence.
type recorder struct {
	accel.Driver
	accel.Context
	sequences [][]accel.Op
}

func (r *recorder) Open(wake func()) (_ accel.Context, err error) {
	r.Context, err = r.Driver.Open(wake)
	return r, err
}

func (r *recorder) Submit(s *accel.Sequence) {
	r.sequences = append(r.sequences, slices.Clone(s.Steps()))
	r.Context.Submit(s)
}

func TestEachIORunsOneSequenceWithTheStepsOfThreeLayers(t *testing.T) {
	driver := &recorder{Driver: accel.Inline()}
	s := newStack(t, driver)
	expect := func(size int, steps ...accel.Op) {
		t.Helper()
		var ran [][]accel.Op
		s.poller.Call(func() { ran, driver.sequences = driver.sequences, nil })
		if !reflect.DeepEqual(ran, [][]accel.Op{steps}) {
			t.Errorf("%d bytes ran %v, want only %v", size, ran, steps)
		}
	}
	s.poller.Call(func() { driver.sequences = nil })

	for _, size := range sizes {
		data := bytes.Repeat([]byte("npid"), size/4)
		copy(s.buffer.Bytes, data)
		s.transfer(t, nvme.OpWrite, size)
		expect(size, accel.OpCopy, accel.OpEncrypt, accel.OpCRC32C)

		clear(s.buffer.Bytes)
		s.transfer(t, nvme.OpRead, size)
		expect(size, accel.OpCRC32C, accel.OpDecrypt, accel.OpCopy)
		if !bytes.Equal(s.buffer.Bytes[:size], data) {
			t.Errorf("%d bytes read back wrong", size)
		}
	}
}
