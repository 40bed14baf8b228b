PREFIX ?= /usr/local
DESTDIR ?=
CARGO_TARGET_DIR ?= target
# Debian's releases with Slurm 24.11 and 26.05. `make test` covers the machine's own.
SUITES ?= trixie forky
FUZZ_SECONDS ?= 180
BENCH ?= *

BUILT := $(abspath $(CARGO_TARGET_DIR))/dist
PACKAGES := $(abspath $(CARGO_TARGET_DIR))/packages
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
SOURCES := Cargo.toml Cargo.lock build.rs $(shell find src crates/node crates/gpu crates/counters kernels -type f)
# Always for the whole workspace: another choice of packages has other features, and is built anew.
TEST := cargo test --locked --no-fail-fast --workspace
# Many tests wait for Slurm more than they compute.
export RUST_TEST_THREADS ?= $(shell echo $$(($$(nproc) + 2)))

.PHONY: all demo downloads build-tests test test-deployment test-releases test-packages test-guest \
	test-frameworks test-network test-gpu lint check-aarch64 deny bench fuzz kernels install uninstall deb rpm clean

# Real files, so that `sudo make install` after `make` needs no Rust. They are copies, because other
# cargo commands replace the originals with ones of other features.
all: $(BUILT)/libtopobind.so $(BUILT)/topobind

# Alone, and without the command's parts: cargo optimises across crates only for a single crate type.
$(BUILT)/libtopobind.so: $(SOURCES)
	@scripts/install-packages build
	cargo rustc --locked --lib --crate-type cdylib --profile plugin --no-default-features --features spank \
	    --config 'build.rustflags = ["--cfg", "plugin_only"]'
	@install -D $(CARGO_TARGET_DIR)/plugin/libtopobind.so $@

$(BUILT)/topobind: $(SOURCES)
	cargo build --locked --release --no-default-features --features cli
	@install -D $(CARGO_TARGET_DIR)/release/topobind $@

demo:
	@scripts/install-packages demo
	cargo build --locked --lib
	@scripts/demo $(CARGO_TARGET_DIR)/debug/libtopobind.so

# What the tests would fetch on first use.
downloads:
	@scripts/install-packages chroots
	for sdk in rocm cuda-12 cuda-13; do scripts/gpu-sdk $$sdk || exit; done
	for chroot in trixie:in-guest $(SUITES); do scripts/in-release $$chroot || exit; done
	scripts/install-frameworks
	scripts/install-apptainer
	for mpi in openmpi-4 openmpi-5; do scripts/install-mpi $$mpi || exit; done

build-tests:
	@scripts/install-packages test
	$(TEST) --no-run --lib --bins --test '*'

test: all
	@scripts/install-packages test
	$(TEST)

test-deployment: test-releases test-packages test-guest test-frameworks test-network

# The same built library and tests each time: only the Slurm around them changes. The run of 500
# steps repeats what other tests do once on each release, so it is left to `make test`.
test-releases: all
	@scripts/install-packages test chroots
	status=0; for suite in $(SUITES); do \
	    TOPOBIND_SUITE=$$suite $(TEST) --test slurm --test prolog -- --skip five_hundred_steps || status=1; \
	done; exit $$status

test-packages: all
	@scripts/install-packages test deb rpm
	$(TEST) --test packages

test-guest test-frameworks test-network: test-%: all
	@scripts/install-packages test $*
	$(TEST) --test $*

# A GPU machine may have no compiler. The command that was built elsewhere then serves as it is.
test-gpu: $(if $(shell command -v cargo),$(BUILT)/topobind)
	@test -x $(BUILT)/topobind || { echo "without cargo, copy a built command to $(BUILT)/topobind" >&2; exit 2; }
	$(BUILT)/topobind doctor --hardware

lint:
	@scripts/install-packages lint
	scripts/lint

check-aarch64:
	@scripts/install-packages aarch64
	BINDGEN_EXTRA_CLANG_ARGS=-I/usr/aarch64-linux-gnu/include \
	    scripts/tool aarch64 cargo check --locked --target aarch64-unknown-linux-gnu --target-dir $(CARGO_TARGET_DIR)/aarch64

deny:
	scripts/tool cargo-deny cargo deny --locked check licenses bans

bench: all
	@scripts/install-packages bench network
	cargo bench --locked --quiet --bench '$(BENCH)'

fuzz:
	@scripts/install-packages fuzz
	scripts/tool cargo-fuzz fuzz/run $(FUZZ_SECONDS)

kernels:
	@scripts/install-packages kernels
	kernels/build

install: all
	@packaging/install $(BUILT) "$(PREFIX)" "$(DESTDIR)"

uninstall:
	@packaging/uninstall "$(PREFIX)" "$(DESTDIR)"

deb rpm: all
	@scripts/install-packages $@
	@packaging/$@ $(BUILT) $(VERSION) $(PACKAGES)

clean:
	cargo clean
