# "make packages" sets ARCH and VERSION, and builds the programs.
name: npid
arch: ${ARCH}
version: ${VERSION}
section: admin
maintainer: The npid project
homepage: https://github.com/npid-project/npid
license: Apache-2.0
description: |-
  NVMe/TCP initiator offload for SmartNICs and IPUs
  Gives hosts NVMe disks whose data is stored, encrypted, on remote targets.
depends: [systemd]
contents:
  - {src: "dist/${ARCH}/npid", dst: /usr/bin/npid, expand: true}
  - {src: "dist/${ARCH}/npictl", dst: /usr/bin/npictl, expand: true}
  - {src: "dist/${ARCH}/npihost", dst: /usr/bin/npihost, expand: true}
  - {src: dist/npictl.bash, dst: /usr/share/bash-completion/completions/npictl}
  - {src: deploy/npid.service, dst: /usr/lib/systemd/system/npid.service}
  - {src: deploy/npihost-ublk@.service, dst: /usr/lib/systemd/system/npihost-ublk@.service}
  - {src: deploy/sysusers.conf, dst: /usr/lib/sysusers.d/npid.conf}
  - {src: deploy/npid.yaml, dst: /etc/npid/npid.yaml, type: config|noreplace}
  - {src: deploy/prometheus/alerts.yaml, dst: /usr/share/npid/alerts.yaml}
  - {src: deploy/grafana/dashboard.json, dst: /usr/share/npid/dashboard.json}
  - {src: test/fio/*.fio, dst: /usr/share/npid/fio/}
  - {src: docs, dst: /usr/share/doc/npid/docs, type: tree}
  # What the manual links to.
  - {src: deploy/npid.*, dst: /usr/share/doc/npid/deploy/}
  - {src: README.md, dst: /usr/share/doc/npid/README.md}
  - {src: LICENSE, dst: /usr/share/doc/npid/LICENSE}
  # Where Debian looks for the licence.
  - {src: LICENSE, dst: /usr/share/doc/npid/copyright}
scripts:
  postinstall: deploy/scripts/postinstall
  preremove: deploy/scripts/preremove
