package config

import (
	"fmt"

	"github.com/npid-project/npid/internal/control/keyservice"
)

// The values of volumes.content_check.
const (
	ContentWarn   = "warn"
	ContentRefuse = "refuse"
	ContentOff    = "off"
)

// Client returns a new client of the key services.
func (k *Keys) Client() *keyservice.Client {
	return keyservice.New(k.Services, k.MasterKeyRef, k.PreviousMasterKeyRef)
}

// keyServices asks no service, so that a check is quick and needs no network.
func (k *checker) keyServices(keys *Keys) {
	named := map[string]bool{}
	for i := range keys.Services {
		service, key := &keys.Services[i], fmt.Sprintf("keys.services[%d]", i)
		k.note(key, service.Check(k.files.read))
		k.require(key+".name", !named[service.Name], "is another service's too")
		named[service.Name] = true
	}
	if keys.MasterKeyRef != "" {
		k.note("keys.master_key_ref", keys.Client().CheckOwn(keys.MasterKeyRef))
	}
	if keys.PreviousMasterKeyRef != "" {
		k.note("keys.previous_master_key_ref", keys.Client().CheckOwn(keys.PreviousMasterKeyRef))
	}
}
