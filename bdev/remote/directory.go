package remote

import (
	"context"
	"net"
	"net/netip"
	"reflect"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/npid-project/npid/nvme"
	"github.com/npid-project/npid/tcp"
)

// discoveryPollInterval serves the discovery services that send no events.
const discoveryPollInterval = 30 * time.Second

// directory is what one discovery endpoint, with its referrals, says of
// subsystems. The fabric's mutex guards it and its services.
type directory struct {
	fabric   *Fabric
	settings func(Target) Settings
	users    int
	volumes  []*Volume

	services []*service            // the first is the endpoint itself
	listings map[string][]Endpoint // by subsystem NQN
	complete bool                  // every service has given a log
}

// service is a standing connection to one discovery controller.
type service struct {
	link
	directory *directory
	reread    signal

	connected bool
	log       []listing // the last that was read; nil before the first
	asked     uint64    // counts calls of refresh
	answered  uint64    // how many of those came before the last read or failure began
}

// listing is a usable entry of a discovery log.
type listing struct {
	subNQN   string // empty for a referral
	endpoint Endpoint
}

func (f *Fabric) acquireDirectory(hostNQN string, endpoint Endpoint, settings func(Target) Settings) *directory {
	key := linkKey{hostNQN, nvme.DiscoveryNQN, endpoint}
	wanted := settings(key.target())
	for _, d := range f.directories[key] {
		if reflect.DeepEqual(d.services[0].settings, wanted) {
			d.users++
			return d
		}
	}
	d := &directory{fabric: f, settings: settings, users: 1}
	d.services = []*service{d.startService(key, wanted)}
	f.directories[key] = append(f.directories[key], d)
	return d
}

func (d *directory) release() {
	if d.users--; d.users > 0 {
		return
	}
	removeFrom(d.fabric.directories, d.services[0].key, d)
	for _, s := range d.services {
		s.stop()
	}
}

func (d *directory) startService(key linkKey, settings Settings) *service {
	s := &service{directory: d, reread: newSignal(), asked: 1}
	s.start(d.fabric, key, settings, s)
	return s
}

// refresh has every log read again, and returns a function that reports whether that is over.
func (d *directory) refresh() (done func() bool) {
	wanted := map[*service]uint64{}
	for _, s := range d.services {
		s.asked++
		wanted[s] = s.asked
		s.reread.raise()
		if !s.connected {
			s.retry.raise()
		}
	}
	return func() bool {
		return !slices.ContainsFunc(d.services, func(s *service) bool { return s.answered < max(wanted[s], 1) })
	}
}

// serve implements linkUser.
func (s *service) serve(ctx context.Context) error {
	controller, err := s.connect(ctx, 1, nvme.NoticeDiscoveryChanged)
	if err != nil {
		return err
	}
	defer s.onLinkDown(controller.Fail)()
	defer controller.Close()
	poll := time.NewTicker(discoveryPollInterval)
	defer poll.Stop()
	for {
		if err := s.read(ctx, controller); err != nil {
			return err
		}
		select {
		case <-s.reread:
		case <-controller.Events():
		case <-poll.C:
		case <-controller.Done():
			return controller.Err()
		case <-ctx.Done():
			return nil
		}
	}
}

func (s *service) read(ctx context.Context, controller *tcp.Controller) error {
	f := s.fabric
	f.mu.Lock()
	asked := s.asked
	f.mu.Unlock()
	entries, err := controller.DiscoveryLog(ctx)
	if err != nil {
		return err
	}
	log := listingsOf(entries, s.key.endpoint)

	f.mu.Lock()
	defer f.mu.Unlock()
	s.connected, s.answered = true, asked
	if ctx.Err() == nil && (s.log == nil || !slices.Equal(log, s.log)) {
		s.log = log
		s.directory.rebuild()
	}
	f.discovered.announce()
	return nil
}

// failed implements linkUser. The last log stays in force.
func (s *service) failed() {
	s.connected, s.answered = false, s.asked
	s.fabric.discovered.announce()
}

// rebuild follows the referrals afresh, and tells the volumes whose listings changed.
func (d *directory) rebuild() {
	earlier, wasComplete, unreached := d.listings, d.complete, d.services[1:]
	d.services, d.listings, d.complete = []*service{d.services[0]}, map[string][]Endpoint{}, true
	for i := 0; i < len(d.services); i++ { //nolint:intrange // follow makes the list longer.
		d.complete = d.complete && d.services[i].log != nil
		for _, entry := range d.services[i].log {
			known := d.listings[entry.subNQN]
			switch {
			case entry.subNQN == "":
				unreached = d.follow(entry.endpoint, unreached)
			case (i > 0 || !d.services[0].settings.provesTarget()) && d.evadesKeys(entry):
				d.services[i].link.log.Warn("ignoring a discovered path that the subsystem's keys do not cover",
					zap.String("listed", entry.subNQN), zap.String("address", entry.endpoint.Address))
			case len(known) < maxPaths && !slices.Contains(known, entry.endpoint):
				d.listings[entry.subNQN] = append(known, entry.endpoint)
			}
		}
	}
	for _, s := range unreached {
		s.stop()
	}
	for _, v := range d.volumes {
		if subNQN := v.identity.SubNQN; d.complete != wasComplete || !slices.Equal(earlier[subNQN], d.listings[subNQN]) {
			v.choosePaths()
		}
	}
}

// evadesKeys reports whether a subsystem that must prove itself at the discovery
// endpoint's address need not at the listed one. Settings may go by address, and anyone may have written the log.
func (d *directory) evadesKeys(entry listing) bool {
	asked := d.services[0].key
	here := d.settings(Target{asked.hostNQN, entry.subNQN, asked.endpoint.Address})
	there := d.settings(Target{asked.hostNQN, entry.subNQN, entry.endpoint.Address})
	return here.provesTarget() && !there.provesTarget()
}

// follow adds the service at endpoint, from among running if it is there, and returns the rest of running.
func (d *directory) follow(endpoint Endpoint, running []*service) []*service {
	there := func(s *service) bool { return s.key.endpoint == endpoint }
	if len(d.services) == maxPaths || slices.ContainsFunc(d.services, there) {
		return running
	}
	if at := slices.IndexFunc(running, there); at >= 0 {
		d.services = append(d.services, running[at])
		return slices.Delete(running, at, at+1)
	}
	key := linkKey{d.services[0].key.hostNQN, nvme.DiscoveryNQN, endpoint}
	d.services = append(d.services, d.startService(key, d.settings(key.target())))
	return running
}

// listingsOf keeps the entries that lead somewhere over TCP. It never returns nil.
func listingsOf(entries []nvme.DiscoveryEntry, asked Endpoint) []listing {
	log := []listing{}
	for i := range entries {
		entry := &entries[i]
		found := listing{nvme.Text(entry.SUBNQN[:]), endpointOf(entry, asked)}
		switch {
		case entry.TRTYPE != nvme.TransportTCP || found.endpoint.check() != nil:
		case entry.SUBTYPE == nvme.SubtypeReferral:
			log = append(log, listing{endpoint: found.endpoint})
		case entry.SUBTYPE == nvme.SubtypeNVM && found.subNQN != "" && len(found.subNQN) <= nvme.MaxNQNBytes:
			log = append(log, found)
		}
	}
	return log
}

// endpointOf returns where an entry points, by the same way out as the service that was asked.
func endpointOf(entry *nvme.DiscoveryEntry, asked Endpoint) Endpoint {
	askedHost, _, _ := net.SplitHostPort(asked.Address)
	host := nvme.Text(entry.TRADDR[:])
	switch address, err := netip.ParseAddr(host); {
	case host == "", err == nil && address.Unmap().IsUnspecified():
		host = askedHost // The target listens on all its addresses.
	case err == nil && address.IsLinkLocalUnicast():
		askedAddress, _ := netip.ParseAddr(askedHost) // A zone names one of our interfaces, not the target's.
		host = address.WithZone(askedAddress.Zone()).String()
	}
	asked.Address = net.JoinHostPort(host, nvme.Text(entry.TRSVCID[:]))
	return asked.canonical()
}
