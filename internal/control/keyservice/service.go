package keyservice

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/url"
	"strings"
	"time"
)

const (
	kmip     = "kmip"
	kmipPort = "5696"

	defaultTimeout = 5 * time.Second
)

// Service is one entry of the configuration's keys.services.
type Service struct {
	Name    string `yaml:"name"`
	Type    string `yaml:"type"`
	Address string `yaml:"address"`
	// Allow lists the paths that volumes may use, each with all that is below it.
	Allow   []string      `yaml:"allow"`
	Timeout time.Duration `yaml:"timeout"`

	CAFile   string `yaml:"ca_file,path"`
	CertFile string `yaml:"cert_file,path"`
	KeyFile  string `yaml:"key_file,path"`

	TokenFile string `yaml:"token_file,path"`
	Namespace string `yaml:"namespace"`
}

// Check fills in the defaults, and returns the first fault. It reads the certificates through read, and not the
// token, which an agent may have yet to write.
func (s *Service) Check(read func(path string) ([]byte, error)) (err error) {
	s.Type, s.Timeout = strings.ToLower(s.Type), cmp.Or(s.Timeout, defaultTimeout)
	if !nameForm.MatchString(s.Name) {
		return errors.New("name: want a letter, and then up to 31 letters, digits, _ or -")
	}
	for i, path := range s.Allow {
		if s.Allow[i] = strings.Trim(path, "/"); !isPath(s.Allow[i]) {
			return fmt.Errorf("allow: %.64q is not a path; %s", path, pathRule)
		}
	}
	switch s.Type {
	case "vault", "openbao":
		err = s.checkVault()
	case kmip:
		err = s.checkKMIP()
	default:
		err = fmt.Errorf("type: %.64q is not one of vault, openbao, kmip", s.Type)
	}
	if err == nil {
		_, err = s.tlsConfig(read)
	}
	return err
}

func (s *Service) checkVault() error {
	s.Address = strings.TrimRight(s.Address, "/")
	u, err := url.Parse(s.Address)
	switch {
	case err != nil || u.Hostname() == "" || s.Address != "https://"+u.Host && s.Address != "http://"+u.Host:
		return errors.New("address: want https://HOST or https://HOST:PORT")
	case u.Scheme == "http" && u.Hostname() != "localhost" && !net.ParseIP(u.Hostname()).IsLoopback():
		return errors.New("address: keys would cross the network in the clear; use https, or http to a loopback address")
	case s.TokenFile == "":
		return errors.New("token_file: is missing")
	case tokenForm.MatchString(s.TokenFile):
		return errors.New("token_file: want the path of a file that holds the token, not the token itself")
	}
	return nil
}

func (s *Service) checkKMIP() error {
	host, port, err := net.SplitHostPort(s.Address)
	if err != nil {
		host, port = strings.Trim(s.Address, "[]"), kmipPort
	}
	switch {
	case host == "" || strings.Contains(s.Address, "/"):
		return errors.New("address: want HOST or HOST:PORT")
	case s.CertFile == "":
		return errors.New("cert_file: is missing, and a KMIP server knows its clients by their certificates")
	case s.TokenFile != "" || s.Namespace != "":
		return errors.New("token_file and namespace are not for KMIP")
	}
	s.Address = net.JoinHostPort(host, port)
	return nil
}

func (s *Service) tlsConfig(read func(path string) ([]byte, error)) (*tls.Config, error) {
	security := &tls.Config{MinVersion: tls.VersionTLS12}
	if s.CAFile != "" {
		authorities, err := read(s.CAFile)
		if err != nil {
			return nil, fmt.Errorf("ca_file: %w", err)
		}
		if security.RootCAs = x509.NewCertPool(); !security.RootCAs.AppendCertsFromPEM(authorities) {
			return nil, fmt.Errorf("ca_file: %s holds no PEM certificate", s.CAFile)
		}
	}
	if (s.CertFile == "") != (s.KeyFile == "") {
		return nil, errors.New("needs both cert_file and key_file, or neither")
	}
	if s.CertFile != "" {
		certificatePEM, certificateErr := read(s.CertFile)
		keyPEM, keyErr := read(s.KeyFile)
		certificate, err := tls.X509KeyPair(certificatePEM, keyPEM)
		if err := cmp.Or(certificateErr, keyErr, err); err != nil {
			return nil, fmt.Errorf("cert_file and key_file: %w", err)
		}
		security.Certificates = []tls.Certificate{certificate}
	}
	return security, nil
}
