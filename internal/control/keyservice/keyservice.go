// Package keyservice fetches keys from Vault, OpenBao and KMIP servers.
//
// It only reads, and keeps nothing between fetches: each makes a new connection, and reads the token and the
// certificates again, so whatever renews those need not tell the daemon. No error holds a key, a token or a server's
// own words. Any goroutine but a poller may use a Client.
package keyservice

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
)

// The causes of a failed fetch.
var (
	ErrInvalid     = errors.New("not a key reference")
	ErrNotAllowed  = errors.New("the configuration does not allow it")
	ErrUnreachable = errors.New("the key service is unavailable")
	ErrRefused     = errors.New("the key service refuses")
	ErrNotFound    = errors.New("the key service has no such key")
)

const (
	// maxFetches is how many run at once at one service, which a reboot would otherwise flood.
	maxFetches    = 8
	maxReplyBytes = 256 << 10
)

// Client reaches the configured services.
type Client struct {
	services []Service
	reserved []string
	turns    map[string]chan struct{} // by service, so that a slow one delays no other
}

// New takes checked services. The reserved references are the daemon's own, and are allowed to no volume.
func New(services []Service, reserved ...string) *Client {
	c := &Client{services: services, reserved: reserved, turns: map[string]chan struct{}{}}
	for _, s := range services {
		c.turns[s.Name] = make(chan struct{}, maxFetches)
	}
	return c
}

func (c *Client) resolve(text string) (*Service, ref, error) {
	r, err := parseRef(text)
	if err != nil {
		return nil, r, err
	}
	i := slices.IndexFunc(c.services, func(s Service) bool { return s.Name == r.service })
	switch {
	case i < 0:
		return nil, r, fmt.Errorf("%w: keys.services has none named %s", ErrInvalid, r.service)
	case c.services[i].Type == kmip && r.field != "":
		return nil, r, fmt.Errorf("%w: a KMIP object has no #FIELD", ErrInvalid)
	}
	return &c.services[i], r, nil
}

// CheckOwn says what is wrong with a reference in the daemon's own settings. It asks no service.
func (c *Client) CheckOwn(text string) error {
	_, _, err := c.resolve(text)
	return err
}

// Check says why a volume may not use a reference. It asks no service.
func (c *Client) Check(text string) error {
	s, r, err := c.resolve(text)
	if err != nil {
		return err
	}
	for _, reserved := range c.reserved {
		if own, err := parseRef(reserved); err == nil && own.service == r.service && own.path == r.path {
			return fmt.Errorf("%s: %w: it holds the master key", text, ErrNotAllowed)
		}
	}
	if !slices.ContainsFunc(s.Allow, r.isWithin) {
		return fmt.Errorf("%s: %w: it is not within the service's allow list", text, ErrNotAllowed)
	}
	return nil
}

// Fetch returns the bytes that a volume's reference names. The caller wipes them.
func (c *Client) Fetch(ctx context.Context, text string) ([]byte, error) {
	if err := c.Check(text); err != nil {
		return nil, err
	}
	return c.FetchOwn(ctx, text)
}

// FetchOwn is Fetch for a reference in the daemon's own settings, to which no allow list applies.
func (c *Client) FetchOwn(ctx context.Context, text string) ([]byte, error) {
	s, r, err := c.resolve(text)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, s.Timeout)
	defer cancel()
	var material []byte
	select {
	case c.turns[s.Name] <- struct{}{}:
		defer func() { <-c.turns[s.Name] }()
		material, err = s.fetch(ctx, r)
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err != nil && ctx.Err() != nil {
		err = fmt.Errorf("%w: %s has not answered in time", ErrUnreachable, s.Address)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", text, err)
	}
	return material, nil
}

func (s *Service) fetch(ctx context.Context, r ref) ([]byte, error) {
	security, err := s.tlsConfig(os.ReadFile)
	if err != nil {
		return nil, err
	}
	if s.Type == kmip {
		return s.fetchKMIP(ctx, security, r)
	}
	return s.fetchVault(ctx, security, r)
}
