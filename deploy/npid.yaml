# npid's settings. Each is shown with its default, or with an example where it
# has none. Check a change with `npid check-config`, and apply it with
# `systemctl restart npid`: hosts keep their disks.

#state_dir: /var/lib/npid
#run_dir: /run/npid
#drain_timeout: 2s

#log:
#  level: info
#  format: text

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

#pollers:
#  count: 1
#  cpus: 2
#  spin: 100us
#  pool_size: 32MiB

#accel:
#  driver: inline
#  threshold: 32KiB
#  workers: 1
#  cpus: 3

#keys:
#  storage: wrapped
#  master_key_file: /etc/npid/master.key
#  previous_master_key_file: /etc/npid/master.key.old
#  lock_unreadable: false

#devices:
#  max: 256
#  transport: vfio-user
#  max_queues: 16
#  doorbells: auto

#volumes:
#  max: 1024
#  layout: plain64
#  deallocate: false
#  write_through: false
#  multipath: failover
#  attach_timeout: 10s
#  io_timeout: 27s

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
#      fence_time: 2s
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

#qmp:
#  address: unix:/run/qemu/guest.qmp
#  timeout: 15s
#  unplug: false
#  buses:
#    - {name: bridge0, count: 32}
