version: v2
modules:
  - path: proto
lint:
  use: [STANDARD]
  # The names in these files are fixed by the clients that already speak them.
  ignore: [proto/sma]
breaking:
  use: [FILE]
