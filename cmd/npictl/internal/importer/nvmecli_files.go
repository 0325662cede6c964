package importer

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"maps"
	"strings"
)

// optionNames turns the flags of `nvme connect-all` into the keys of config.json.
var optionNames = map[string]string{
	"t": "transport", "a": "traddr", "s": "trsvcid", "n": "nqn", "q": "hostnqn", "I": "hostid", "g": "hdr_digest", "G": "data_digest",
	"S": "dhchap_key", "dhchap_secret": "dhchap_key", "C": "dhchap_ctrl_key", "dhchap_ctrl_secret": "dhchap_ctrl_key",
	"p": "persistent", "w": "host_traddr", "f": "host_iface",
}

// words returns each line's words, without comments.
func words(text string) (lines [][]string) {
	for line := range strings.SplitSeq(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(text), "\n") {
		line, _, _ = strings.Cut(line, "#")
		lines = append(lines, strings.Fields(line))
	}
	return lines
}

func parseHostFile(text string) (value string, err error) {
	for _, line := range words(text) {
		if len(line) > 1 || len(line) == 1 && value != "" {
			return "", errors.New("want one word")
		}
		value = cmp.Or(value, cmp.Or(line...))
	}
	return value, nil
}

func parseDiscoveryConf(text string) (ports []port, err error) {
	for i, line := range words(text) {
		p := port{from: fmt.Sprintf("line %d of discovery.conf", i+1), options: map[string]string{"discovery": "true"}}
		for at := 0; at < len(line); at++ {
			name, value, _ := strings.Cut(line[at], "=")
			switch {
			case strings.HasPrefix(name, "--"):
				name = strings.ReplaceAll(name[2:], "-", "_")
			case len(name) > 1 && name[0] == '-':
				name, value = name[1:2], strings.TrimPrefix(line[at][2:], "=")
			default:
				return nil, fmt.Errorf("line %d: word %d is not an option such as --traddr=192.0.2.10", i+1, at+1)
			}
			// A negative number, as in "-l -1", is a value.
			if next := cmp.Or(line[at+1:]...); value == "" && next != "" && (next[0] != '-' || strings.Trim(next, "-0123456789") == "") {
				value, at = next, at+1
			}
			p.options[cmp.Or(optionNames[name], name)] = cmp.Or(strings.Trim(value, `"'`), "true")
		}
		if len(line) > 0 {
			ports = append(ports, p)
		}
	}
	return ports, nil
}

type configHost struct {
	Hostnqn, Hostid string
	DHCHAPKey       string `json:"dhchap_key"`
	Subsystems      []struct {
		NQN   string
		Ports []map[string]any
	}
}

// parseConfigJSON takes the list of hosts that libnvme writes, and the object around it that its schema describes.
func parseConfigJSON(text []byte) (ports []port, err error) {
	var config struct{ Hosts []configHost }
	switch start := bytes.TrimSpace(text); {
	case len(start) == 0:
	case start[0] == '{':
		if err = decodeJSON(text, &config); err == nil && config.Hosts == nil {
			err = errors.New("want a list of hosts")
		}
	default:
		err = decodeJSON(text, &config.Hosts)
	}
	for _, host := range config.Hosts {
		for _, subsystem := range host.Subsystems {
			for i, own := range subsystem.Ports {
				options := map[string]string{"hostnqn": host.Hostnqn, "hostid": host.Hostid, "dhchap_key": host.DHCHAPKey, "nqn": subsystem.NQN}
				maps.DeleteFunc(own, func(_ string, value any) bool { return value == nil || value == "none" })
				for name, value := range own {
					options[name] = fmt.Sprint(value)
				}
				ports = append(ports, port{fmt.Sprintf("port %d of %s in config.json", i+1, subsystem.NQN), options})
			}
		}
	}
	return ports, err
}
