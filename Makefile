PREFIX ?= /usr/local
DESTDIR ?=
CARGO_TARGET_DIR ?= target
# Debian's releases with Slurm 24.11 and 26.05. `make test` covers the machine's own.
SUITES ?= trixie forky
FUZZ_SECONDS ?= 180
BENCH ?= *
HOST := $(shell uname -m)
# The packages are for glibc 2.28, and their compilers come through micromamba.
ARCHITECTURES ?= $(if $(shell command -v micromamba),x86_64 aarch64)
# With PORTABLE=1, `make` gives the packages' files too, so that the tests run what is shipped.
PORTABLE ?=

BUILT := $(abspath $(CARGO_TARGET_DIR))/dist
PACKAGES := $(abspath $(CARGO_TARGET_DIR))/packages
FILES := libtopobind.so topobind
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
SOURCES := Cargo.toml Cargo.lock build.rs $(shell find src crates/node crates/gpu crates/counters kernels -type f)
# For the tests' build, if Slurm has a prefix of its own.
HEADERS := $(filter-out /usr/include,$(shell scripts/slurm-headers))
ifneq ($(HEADERS),)
export SLURM_INCLUDE_DIR := $(HEADERS)
endif
# Always for the whole workspace: another choice of packages has other features, and is built anew.
TEST := cargo test --locked --no-fail-fast --workspace
# Many tests wait for Slurm more than they compute.
export RUST_TEST_THREADS ?= $(shell echo $$(($$(nproc) + 2)))

.PHONY: all portable demo downloads build-tests test test-deployment test-releases test-packages test-guest \
	test-frameworks test-network test-gpu lint deny bench fuzz kernels install uninstall deb rpm clean

# Real files, so that `sudo make install` after `make` needs no Rust. They are copies, because other
# cargo commands replace the originals with ones of other features.
all: $(BUILT)/libtopobind.so $(BUILT)/topobind

ifeq ($(PORTABLE),)
$(BUILT)/topobind $(BUILT)/libtopobind.so: $(SOURCES)
	@scripts/install-packages build
	scripts/build $@
else
$(addprefix $(BUILT)/,$(FILES)): $(BUILT)/%: $(BUILT)/$(HOST)/%
	@install $< $@
endif

$(foreach architecture,x86_64 aarch64,$(addprefix $(BUILT)/$(architecture)/,$(FILES))): $(SOURCES)
	@scripts/install-packages build
	scripts/build $@ $(notdir $(@D))

portable: $(foreach architecture,$(ARCHITECTURES),$(addprefix $(BUILT)/$(architecture)/,$(FILES)))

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
	scripts/from-conda slurm slurm=22.05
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

test-packages: all portable
	@scripts/install-packages test deb rpm packages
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

ifeq ($(ARCHITECTURES),)
deb rpm: all
	@scripts/install-packages $@
	@echo "Without micromamba, the package is only for this machine's architecture and glibc." >&2
	@packaging/$@ $(BUILT) $(VERSION) $(PACKAGES)
else
# This machine's own build of the command writes the manual pages for all.
deb rpm: portable $(BUILT)/$(HOST)/topobind
	@scripts/install-packages $@
	@for architecture in $(ARCHITECTURES); do \
	    MANUAL_FROM=$(BUILT)/$(HOST)/topobind packaging/$@ $(BUILT)/$$architecture $(VERSION) $(PACKAGES) || exit; \
	done
endif

clean:
	cargo clean
