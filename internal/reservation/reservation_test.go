package reservation

import (
	"reflect"
	"testing"

	"github.com/npid-project/npid/nvme"
)

func host(number uint64) [16]byte { return [16]byte{byte(number)} }

// run executes a command for a host whose key is its number.
func run(t *testing.T, s *State, from uint64, opcode uint8, cdw10 uint32, other uint64, want nvme.Status) {
	t.Helper()
	var status nvme.Status
	if *s, status = s.Execute(host(from), &nvme.Command{Opcode: opcode, CDW10: cdw10}, nvme.ReservationKeys{Current: from, Other: other}); status != want {
		t.Fatalf("host %d, opcode %#x, CDW10 %#x: %v, want %v", from, opcode, cdw10, status, want)
	}
}

// reserved has hosts 1 and 2 registered, and a reservation that host 1 acquired.
func reserved(t *testing.T, kind uint32) *State {
	s := new(State)
	run(t, s, 1, nvme.OpReservationRegister, Register, 1, nvme.Success)
	run(t, s, 2, nvme.OpReservationRegister, Register, 2, nvme.Success)
	run(t, s, 1, nvme.OpReservationAcquire, Acquire|kind<<TypeShift, 0, nvme.Success)
	return s
}

func access(s *State) (text string) {
	for number := range uint64(3) {
		text += map[bool]string{true: "r", false: "-"}[s.Allows(host(number+1), true)]
		text += map[bool]string{true: "w", false: "-"}[s.Allows(host(number+1), false)]
	}
	return text
}

func TestEachTypeAdmitsItsHostsBeforeAndAfterAPreempt(t *testing.T) {
	for kind, want := range map[uint32][2]string{
		WriteExclusive: {"rwr-r-", "r-rwr-"}, ExclusiveAccess: {"rw----", "--rw--"},
		WriteExclusiveRegistrantsOnly: {"rwrwr-", "r-rwr-"}, ExclusiveAccessRegistrantsOnly: {"rwrw--", "--rw--"},
		WriteExclusiveAllRegistrants: {"rwrwr-", "r-rwr-"}, ExclusiveAccessAllRegistrants: {"rwrw--", "--rw--"},
	} {
		s := reserved(t, kind)
		before := access(s)
		run(t, s, 3, nvme.OpReservationAcquire, Preempt|kind<<TypeShift, 1, conflict)
		run(t, s, 2, nvme.OpReservationAcquire, Preempt|kind<<TypeShift, 9, conflict)
		run(t, s, 2, nvme.OpReservationAcquire, PreemptAndAbort|kind<<TypeShift, 1, nvme.Success)
		if got := [2]string{before, access(s)}; got != want {
			t.Errorf("type %d gives %v, want %v", kind, got, want)
		}
		if parsed, err := ParseReport(s.Report()); err != nil || !reflect.DeepEqual(parsed, *s) {
			t.Errorf("%+v was reported as %+v, %v", *s, parsed, err)
		}
	}
}

func TestAReservationEndsWithItsLastHolder(t *testing.T) {
	for _, end := range []func(*State){
		func(s *State) { run(t, s, 2, nvme.OpReservationRegister, Unregister, 0, nvme.Success) },
		func(s *State) { run(t, s, 2, nvme.OpReservationRelease, Clear, 0, nvme.Success) },
		func(s *State) {
			run(t, s, 2, nvme.OpReservationRelease, WriteExclusive<<TypeShift, 0, invalidField)
			run(t, s, 2, nvme.OpReservationRelease, WriteExclusiveAllRegistrants<<TypeShift, 0, nvme.Success)
		},
	} {
		s := reserved(t, WriteExclusiveAllRegistrants)
		run(t, s, 1, nvme.OpReservationRegister, Unregister, 0, nvme.Success)
		before := access(s)
		if end(s); before != "r-rwr-" || access(s) != "rwrwrw" {
			t.Errorf("access was %s and then %s", before, access(s))
		}
	}
}

func FuzzParseReport(f *testing.F) {
	f.Add(State{Registrants: make([]nvme.Registrant, 2)}.Report()[:150])
	f.Fuzz(func(t *testing.T, data []byte) {
		if s, err := ParseReport(data); err == nil && len(s.Report()) > len(data) {
			t.Errorf("%d registrants came from %d bytes", len(s.Registrants), len(data))
		}
	})
}
