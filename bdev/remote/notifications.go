package remote

import (
	"context"
	"time"

	"github.com/npid-project/npid/internal/reservation"
	"github.com/npid-project/npid/nvme"
)

// echoTime is how far apart two paths may report one reservation notification.
const echoTime = 5 * time.Second

// echoes tells new notifications of one type from copies: each of a host's controllers gets its own.
type echoes struct {
	heard  map[*route]int
	passed int
	last   time.Time
}

// isNew reports whether the route has now given more of them than any other.
func (e *echoes) isNew(from *route, now time.Time) bool {
	if now.Sub(e.last) > echoTime {
		*e = echoes{heard: map[*route]int{}}
	}
	if e.heard[from]++; e.heard[from] <= e.passed {
		return false
	}
	e.passed, e.last = e.passed+1, now
	return true
}

// readNotifications empties the controller's Reservation Notification log, which gives one entry at a time.
func (sc *scanner) readNotifications(ctx context.Context) error {
	data := make([]byte, reservation.EntryBytes)
	for range reservation.MaxNotifications + 1 {
		var entry reservation.Notification
		err := sc.session.controller.ReadLog(ctx, reservation.Log, nvme.AllNamespaces, data)
		if refused(err) {
			return nil
		}
		if err == nil {
			err = nvme.Unmarshal(data, &entry)
		}
		if err != nil || entry.Type == 0 {
			return err
		}
		sc.passOn(entry)
	}
	return nil
}

func (sc *scanner) passOn(entry reservation.Notification) {
	sc.path.fabric.mu.Lock()
	defer sc.path.fabric.mu.Unlock()
	for _, vp := range sc.path.volumePaths {
		s := vp.volume.sharing
		if s == nil || vp.route == nil || vp.route.nsid != entry.NSID || entry.Type > reservation.ReservationPreempted {
			continue
		}
		if s.recent[entry.Type] == nil {
			s.recent[entry.Type] = new(echoes)
		}
		if listener := s.listener.Load(); s.recent[entry.Type].isNew(vp.route, time.Now()) && listener != nil {
			(*listener)(entry.Type)
		}
	}
}
