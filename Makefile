VERSION ?= $(shell git describe --tags --match 'v*' 2>/dev/null | cut -c2- | grep . || echo "0.0.$$(git rev-list --count HEAD)")
ARCHES ?= amd64 arm64
FORMATS ?= deb rpm
PACKAGE_DIR ?= dist
FUZZ_TIME ?= 1m

MODULE := github.com/npid-project/npid
# Not default.pgo, with which each test that builds npid would compile everything again.
PGO ?= cmd/npid/bench.pgo
GO_BUILD := CGO_ENABLED=0 go build -pgo $(PGO) -ldflags '-X $(MODULE)/internal/version.release=$(VERSION)'

# Tools are pinned here, which keeps them out of the module's requirements.
LINT_VERSION := 2.12.2
BUF_VERSION := 1.66.0
GRPCURL_VERSION := 1.9.3
VAULT_VERSION := 2.0.1
APIDIFF_VERSION := 0.0.0-20261211212107-2c960c75c82f
PREBUILT := $(CURDIR)/bin/prebuilt
LINT := $(or $(wildcard $(PREBUILT)/bin/golangci-lint),go run github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$(LINT_VERSION))
BUF := $(or $(wildcard $(PREBUILT)/bin/buf),go run github.com/bufbuild/buf/cmd/buf@v$(BUF_VERSION))
NFPM := go run github.com/goreleaser/nfpm/v2/cmd/nfpm@v2.48.0
# The linter's cache holds absolute paths. Shared between checkouts, it reports
# one's findings in another, and misses the comments that excuse them.
export GOLANGCI_LINT_CACHE := $(CURDIR)/bin/lint-cache
export PATH := $(CURDIR)/bin/tools:$(PREBUILT)/bin:$(CURDIR)/bin/vault/bin:$(PATH)

# "make lint" runs go vet once for all of these.
GO_TEST := go test -vet=off
DATA_PATH := ./accel/... ./bdev/... ./crypto/... ./handover ./hostmem ./npi/... ./nvme ./nvmf/... ./poller ./tcp/... ./vhost \
	./internal/commit ./internal/crc32c ./internal/invariants ./internal/list ./internal/prefetch ./internal/windowfile ./test/conformance ./test/stack
SYSTEM_FILES = $(shell grep -rlx --include='*_test.go' '//go:build system' .)
SYSTEM_TESTS = $(shell grep -hoP '^func \KTest\w+' $(SYSTEM_FILES) | paste -sd '|')
# These do not fit in CI's half hour.
LONG_LAB_TESTS := ^Test(GuestKeepsItsDiskWhileTheDaemonIsAway|Driver|GuestIOMMU|VirtioMem|UpdateUnderLinux|ExportWipeAndApplyUnderLinux|OPI|PackageUnderSystemd|Ublk|Migration|MigrationOfAnExclusiveVolume|LinuxBootsFromVirtio|RestartsUnderLinux|SharedVolumeUnderLinux|CompressOnVDO)$$

.PHONY: build prebuilt-tools grpcurl vault precompile test test-race test-arm64 test-purego test-lookaside test-invariants test-compat test-system test-lab test-lab-long lint generate check-generated fuzz bench profile packages clean

build:
	$(GO_BUILD) -o bin/ ./cmd/...

# Optional: it saves the minutes that compiling these tools takes.
prebuilt-tools:
	micromamba create -q -y -p $(PREBUILT) -c conda-forge golangci-lint=$(LINT_VERSION) buf=$(BUF_VERSION) grpcurl=$(GRPCURL_VERSION)

# Debian has no Vault, and compiling it takes too long.
vault:
	@command -v vault >/dev/null || command -v micromamba >/dev/null || \
		{ echo "the system tests need Vault: put vault on the PATH, or micromamba to install it from conda-forge" >&2; exit 1; }
	command -v vault >/dev/null || micromamba create -q -y -p $(CURDIR)/bin/vault -c conda-forge vault=$(VAULT_VERSION)

# Fills Go's cache for test-race, test-arm64 and packages.
precompile:
	$(GO_TEST) -race -exec true ./...
	GOARCH=arm64 $(GO_TEST) -exec true $(DATA_PATH)
	for arch in $(ARCHES); do GOARCH=$$arch $(GO_BUILD) -o /dev/null ./cmd/... || exit; done
	$(NFPM) --version

test:
	go test ./...

test-race:
	GORACE=atexit_sleep_ms=0 $(GO_TEST) -race -short ./...

# Needs qemu-user-static, on any other architecture.
test-arm64:
	GOARCH=arm64 $(GO_TEST) -short -exec qemu-aarch64-static $(DATA_PATH)

test-purego:
	$(GO_TEST) -short -tags purego ./accel/xts ./crypto

test-lookaside:
	NPID_TEST_ACCEL=lookaside $(GO_TEST) -short $(DATA_PATH)
	NPID_TEST_ACCEL=lookaside $(GO_TEST) -run '^Test(Kills|Restarts|VirtioKillsAndUpgrades)$$' ./test/restart

# The data path again, with its costly checks compiled in.
test-invariants:
	$(GO_TEST) -short -tags invariants $(DATA_PATH)

# Needs git's history, from which it builds each release.
test-compat:
	GOBIN=$(CURDIR)/bin/tools go install golang.org/x/exp/cmd/apidiff@v$(APIDIFF_VERSION)
	$(GO_TEST) -tags compat -count=1 ./test/compat $(COMPAT_FLAGS)

grpcurl:
	test -x $(PREBUILT)/bin/grpcurl || GOBIN=$(CURDIR)/bin/tools go install github.com/fullstorydev/grpcurl/cmd/grpcurl@v$(GRPCURL_VERSION)

# Needs root, fio, openssl, iproute2, nftables and prometheus.
test-system: grpcurl vault
	$(GO_TEST) -tags system -run '^($(SYSTEM_TESTS))$$' $(sort $(dir $(SYSTEM_FILES)))

# Needs root the first time, to build the lab.
test-lab: grpcurl
	test/lab/bin/build
	$(GO_TEST) -tags lab -count=1 -timeout 30m -v -skip '$(LONG_LAB_TESTS)' ./test/lab

# Also needs syslinux and mtools.
test-lab-long: grpcurl
	test/lab/bin/build
	$(GO_TEST) -tags lab -count=1 -timeout 60m -v -run '$(LONG_LAB_TESTS)' ./test/lab

lint:
	go build ./...
	go vet -tags compat,lab,system ./...
	go vet -tags invariants $(DATA_PATH)
	GOARCH=arm64 go vet ./accel/...
	$(LINT) run
	$(BUF) lint

generate:
	GOBIN=$(CURDIR)/bin/tools go install google.golang.org/protobuf/cmd/protoc-gen-go@v1.36.12
	GOBIN=$(CURDIR)/bin/tools go install google.golang.org/grpc/cmd/protoc-gen-go-grpc@v1.6.2
	$(BUF) generate
	go generate ./...
	go mod tidy

check-generated: generate
	git diff --exit-code
	test -z "$$(git status --porcelain)"
	$(BUF) breaking --against proto/released.binpb

fuzz:
	@grep -rEo --include='*_test.go' '^func Fuzz\w+' . | while IFS=': ' read -r file _ target; do \
		go test -run '^$$' -fuzz "^$$target\$$" -fuzztime $(FUZZ_TIME) -fuzzminimizetime 100x "$$(dirname "$$file")" || exit; \
	done

bench: build
	go run ./test/bench --npid bin/npid $(BENCH_FLAGS)

# Renews the profile that guides the compiler.
profile:
	rm -rf bin/profiles && mkdir -p bin/profiles
	GOFLAGS=-trimpath go run ./test/bench --profiles bin/profiles --no-floor --runs 4 --duration 1s \
		--rows '^rand(read|write)-4k|^vm32-(read|write)-qd.-0us(-virtio)?$$'
	go tool pprof -proto -output $(PGO) bin/profiles/*.pprof

packages:
	mkdir -p dist $(PACKAGE_DIR)
	go run ./cmd/npictl completion bash >dist/npictl.bash
	for arch in $(ARCHES); do \
		GOARCH=$$arch $(GO_BUILD) -o dist/$$arch/ ./cmd/... || exit; \
		for format in $(FORMATS); do \
			ARCH=$$arch VERSION=$(VERSION) $(NFPM) package -f deploy/nfpm.yaml -p $$format -t $(PACKAGE_DIR) || exit; \
		done; \
	done

clean:
	rm -rf bin dist
