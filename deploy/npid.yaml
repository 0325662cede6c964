# npid's settings. Each is shown with its default, or with an example if it has
# no default. To change one, remove the # before it and before its section.
# Then run `systemctl reload npid`, which checks the file before it restarts the daemon.
# Hosts keep their disks across a restart, but a stop takes NVMe drives from VMs.
# Every key is described in /usr/share/doc/npid/docs/reference/configuration.md.

# The state folder survives a reboot. Keep the run folder on tmpfs.
#state_dir: /var/lib/npid
#run_dir: /run/npid
# How long a restart waits for writes in flight.
#drain_timeout: 2s

#log:
#  level: info
#  format: text

# The management API. Anyone who can call it has full control. TCP addresses
# other than loopback need the tls section, whose paths here are examples.
#grpc:
#  listen: [unix:/run/npid/npid.sock]
#  group: npid
#  insecure_plaintext: false
#  tls:
#    cert_file: /etc/npid/server.crt
#    key_file: /etc/npid/server.key
#    client_ca_file: /etc/npid/clients.crt

#metrics:
#  listen: 127.0.0.1:9464
#  pprof: false

# The threads that serve I/O. cpus is an example: by default they are not pinned.
#pollers:
#  count: 1
#  cpus: 2
#  spin: 100us
#  pool_size: 32MiB
#  balance: true

# Where data is copied, encrypted and checksummed: on the pollers (inline), or
# on worker threads (lookaside). cpus is an example.
#accel:
#  driver: inline
#  threshold: 32KiB
#  workers: 1
#  cpus: 3

# Whether volumes' keys are stored, encrypted under a master key (wrapped), or
# not stored (none). The files are examples: by default npid makes a master key
# in the state folder.
#keys:
#  storage: wrapped
#  master_key_file: /etc/npid/master.key
#  previous_master_key_file: /etc/npid/master.key.old
#  lock_unreadable: false
#  # An example of a service that holds keys, for --key-ref and for the master key.
#  services:
#    - name: vault
#      type: vault
#      address: https://vault.example.com:8200
#      ca_file: /etc/npid/vault-ca.crt
#      token_file: /run/vault-agent/token
#      allow: [secret/data/npid]
#      timeout: 5s
#  master_key_ref: vault:secret/data/cards/card-17
#  previous_master_key_ref: vault:secret/data/cards/card-17-old

# Devices are the drives that hosts see.
#devices:
#  max: 256
#  transport: vfio-user
#  max_queues: 16
#  doorbells: auto

# Volumes are the remote namespaces that are attached to devices.
#volumes:
#  max: 1024
#  layout: plain64
#  require_encryption: false
#  content_check: warn
#  deallocate: false
#  write_through: false
#  flush_interval: 1s
#  fail_flush_after_loss: false
#  exclusive: false
#  hold: false
#  multipath: failover
#  attach_timeout: 10s
#  io_timeout: 27s

# Connections to targets. Only the values under defaults are defaults. The rest
# are examples.
#fabric:
#  hostnqn: nqn.2026-01.com.example:card-17
#  defaults:
#    header_digest: true
#    data_digest: true
#    allow_declined_digests: false
#    keep_alive_timeout: 5s
#    admin_timeout: 5s
#    command_timeout: 10s
#    queue_depth: 128
#  targets:
#    - address: 192.0.2.0/24
#      interface: data0
#      source: 192.0.2.17
#    - subnqn: nqn.2026-01.com.example:array
#      # Too short a fence_time can corrupt data. Leave it out unless you know
#      # how soon this target ends the commands of a lost connection.
#      fence_time: 20s
#      # Admits paths whose serial number or controller id says that they lead
#      # to another target. With a copy of the target, that corrupts data.
#      trust_paths: false
#      auth:
#        host_secret_file: /etc/npid/host.secret
#        controller_secret_file: /etc/npid/array.secret
#        hashes: [sha256, sha384, sha512]
#        dh_groups: [ffdhe2048, ffdhe3072]
#      tls:
#        key_file: /etc/npid/array.psk
#        identity_version: 0
#        labels: rfc8446
#  ports:
#    - interface: data0
#      addresses: [192.0.2.17/24]
#      mtu: 9000
#      filter: false

# An example of plugging new devices into a running QEMU. Leave unplug off with
# QEMU 11.1, which crashes when a device with MSI-X is removed.
#qmp:
#  address: unix:/run/qemu/guest.qmp
#  timeout: 15s
#  msix: false
#  unplug: false
#  buses:
#    - {name: bridge0, count: 32}
