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

const (
	// discoveryPollInterval serves the discovery services that send no events.
	discoveryPollInterval = 30 * time.Second
	// suspectInterval is the least time between the reads that failing paths ask for.
	suspectInterval = time.Second
)

// discoveryClient follows the discovery logs of one endpoint and its referrals. The fabric's mutex guards it and
// its services.
type discoveryClient struct {
	fabric   *Fabric
	settings func(Target) Settings // those of the first volume, for referrals
	users    int
	volumes  []*Volume

	services []*service              // the first is the endpoint itself
	listings map[string][]listing    // by subsystem NQN
	warned   map[discoveryEntry]bool // the ignored entries that have been logged since the last change
	complete bool                    // every service has given a log
}

// service is a persistent connection to one discovery controller.
type service struct {
	reconnector
	discoveryClient *discoveryClient
	reread          signal
	suspect         signal // a path has failed

	connected bool
	log       []discoveryEntry // the last that was read; nil before the first
	asked     uint64           // counts calls of refresh
	answered  uint64           // the value of asked when the last read began, or at the last failure
}

// listing is an address at which some log has a subsystem.
type listing struct {
	endpoint Endpoint
	proven   bool // the discovery endpoint itself listed it, and has authenticated itself
}

// discoveryEntry is a usable entry of a discovery log.
type discoveryEntry struct {
	subNQN   string // empty for a referral
	endpoint Endpoint
}

func (f *Fabric) acquireDiscoveryClient(hostNQN string, endpoint Endpoint, settings func(Target) Settings) *discoveryClient {
	key := connKey{hostNQN, nvme.DiscoveryNQN, endpoint}
	wanted := settings(key.target())
	for _, d := range f.discoveryClients[key] {
		if reflect.DeepEqual(d.services[0].settings, wanted) {
			d.users++
			return d
		}
	}
	d := &discoveryClient{fabric: f, settings: settings, users: 1}
	d.services = []*service{d.startService(key, wanted)}
	f.discoveryClients[key] = append(f.discoveryClients[key], d)
	return d
}

func (d *discoveryClient) release() {
	if d.users--; d.users > 0 {
		return
	}
	removeFrom(d.fabric.discoveryClients, d.services[0].key, d)
	for _, s := range d.services {
		s.stop()
	}
}

func (d *discoveryClient) startService(key connKey, settings Settings) *service {
	s := &service{discoveryClient: d, reread: newSignal(), suspect: newSignal(), asked: 1}
	s.start(d.fabric, key, settings, s)
	return s
}

// refresh has every log read again, and returns a function that reports whether that is over.
func (d *discoveryClient) refresh() (done func() bool) {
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

// serve implements connUser.
func (s *service) serve(ctx context.Context) error {
	controller, err := s.connect(ctx, 1, nvme.NoticeDiscoveryChanged)
	if err != nil {
		return err
	}
	defer s.onLinkDown(controller.Fail)()
	defer func() {
		if ctx.Err() != nil {
			shutDown(s.fabric.ctx, controller)
		}
		controller.Close()
	}()
	for err == nil {
		if err = s.read(ctx, controller); err == nil {
			err = s.awaitChange(ctx, controller)
		}
	}
	if ctx.Err() != nil { // Some discovery services do not survive a host that just goes away.
		ctx, cancel := context.WithTimeout(s.fabric.ctx, shutdownTimeout)
		defer cancel()
		_ = controller.Shutdown(ctx) // The controller is closed even if this fails.
	}
	return err
}

// awaitChange returns when the log that has just been read is due to be read again.
func (s *service) awaitChange(ctx context.Context, controller *tcp.Controller) error {
	poll, soonest := time.NewTimer(discoveryPollInterval), time.Now().Add(suspectInterval)
	defer poll.Stop()
	for {
		select {
		case <-s.suspect:
			poll.Reset(time.Until(soonest))
			continue
		case <-s.reread:
		case <-controller.Events():
		case <-poll.C:
		case <-controller.Done():
			return controller.Err()
		case <-ctx.Done():
			return ctx.Err()
		}
		return nil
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
	log := usableEntries(entries, s.key.endpoint)

	f.mu.Lock()
	defer f.mu.Unlock()
	s.connected, s.answered = true, asked
	if ctx.Err() == nil && (s.log == nil || !slices.Equal(log, s.log)) {
		s.log = log
		s.discoveryClient.rebuild()
	}
	f.discovered.broadcast()
	return nil
}

// failed implements connUser. The last log stays in force.
func (s *service) failed() {
	s.connected, s.answered = false, s.asked
	s.fabric.discovered.broadcast()
}

// rebuild follows the referrals afresh, and tells each volume whose endpoints have changed.
func (d *discoveryClient) rebuild() {
	earlier, wasComplete, unreached := d.listings, d.complete, d.services[1:]
	d.services, d.listings, d.complete = []*service{d.services[0]}, map[string][]listing{}, true
	d.warned = map[discoveryEntry]bool{}
	for i := 0; i < len(d.services); i++ { //nolint:intrange // follow makes the list longer.
		d.complete = d.complete && d.services[i].log != nil
		for _, entry := range d.services[i].log {
			if entry.subNQN == "" {
				unreached = d.follow(entry.endpoint, unreached)
			} else {
				proven := i == 0 && d.services[0].settings.authenticatesTarget()
				d.listings[entry.subNQN] = append(d.listings[entry.subNQN], listing{entry.endpoint, proven})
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

// endpointsOf returns the listed addresses of a subsystem that a volume with these settings may use.
func (d *discoveryClient) endpointsOf(subNQN string, settings func(Target) Settings) (endpoints []Endpoint) {
	for _, listed := range d.listings[subNQN] {
		switch entry := (discoveryEntry{subNQN, listed.endpoint}); {
		case len(endpoints) == maxPaths || slices.Contains(endpoints, listed.endpoint):
		case listed.proven || !d.skipsAuthentication(entry, settings):
			endpoints = append(endpoints, listed.endpoint)
		case !d.warned[entry]:
			d.warned[entry] = true
			d.services[0].reconnector.log.Warn("ignoring a discovered path that the subsystem's keys do not cover",
				zap.String("listed", subNQN), zap.String("address", listed.endpoint.Address))
		}
	}
	return endpoints
}

// skipsAuthentication reports whether the settings authenticate a subsystem at the discovery endpoint's address,
// but not at the address in entry. Settings can depend on the address, so a forged log could otherwise turn
// authentication off.
func (d *discoveryClient) skipsAuthentication(entry discoveryEntry, settings func(Target) Settings) bool {
	asked := d.services[0].key
	here := settings(Target{asked.hostNQN, entry.subNQN, asked.endpoint.Address})
	there := settings(Target{asked.hostNQN, entry.subNQN, entry.endpoint.Address})
	return here.authenticatesTarget() && !there.authenticatesTarget()
}

// keysCover reports whether one of the volume's discovery endpoints could give it a path that was stored. The keys
// may be newer than the path.
func (v *Volume) keysCover(stored Endpoint) bool {
	return slices.ContainsFunc(v.discoveryClients, func(d *discoveryClient) bool {
		return d.services[0].settings.authenticatesTarget() || !d.skipsAuthentication(discoveryEntry{v.identity.SubNQN, stored}, v.spec.Settings)
	})
}

// follow adds the service at endpoint. It reuses one from running if it can, and returns those that are left.
func (d *discoveryClient) follow(endpoint Endpoint, running []*service) []*service {
	there := func(s *service) bool { return s.key.endpoint == endpoint }
	if len(d.services) == maxPaths || slices.ContainsFunc(d.services, there) {
		return running
	}
	if at := slices.IndexFunc(running, there); at >= 0 {
		d.services = append(d.services, running[at])
		return slices.Delete(running, at, at+1)
	}
	key := connKey{d.services[0].key.hostNQN, nvme.DiscoveryNQN, endpoint}
	d.services = append(d.services, d.startService(key, d.settings(key.target())))
	return running
}

// usableEntries returns the NVMe/TCP entries that have a valid address and port (NVMe/TCP 1.0, 3.1.2). It never
// returns nil.
func usableEntries(entries []nvme.DiscoveryEntry, asked Endpoint) []discoveryEntry {
	log := []discoveryEntry{}
	for i := range entries {
		entry := &entries[i]
		found := discoveryEntry{nvme.Text(entry.SUBNQN[:]), endpointOf(entry, asked)}
		switch {
		case entry.TRTYPE != nvme.TransportTCP || found.endpoint.check() != nil:
		case entry.SUBTYPE == nvme.SubtypeReferral:
			log = append(log, discoveryEntry{endpoint: found.endpoint})
		case entry.SUBTYPE == nvme.SubtypeNVM && found.subNQN != "" && len(found.subNQN) <= nvme.MaxNQNBytes:
			log = append(log, found)
		}
	}
	return log
}

// endpointOf returns the entry's address, with the local interface and source of the service that was asked.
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
