# Everything is a release build, so that llama.cpp is compiled once.

MODEL_ID ?= HuggingFaceTB/SmolLM2-360M-Instruct
PORT ?= 3000
TEST_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

VENV := target/venv
KUBERNETES ?= target/kubernetes
ARM := aarch64-unknown-linux-gnu
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
export PATH := $(PATH):$(HOME)/.cargo/bin

# Installs those of the given Debian packages that are missing. Other systems bring their own.
define apt-install
	@command -v dpkg-query >/dev/null || exit 0; \
	missing=$$(for package in $(1); do \
		dpkg-query -W -f '$${Status}' $$package 2>/dev/null | grep -q 'ok installed' || echo $$package; \
	done); \
	[ -z "$$missing" ] || { $(SUDO) apt-get update && \
		$(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends $$missing; }
endef

.PHONY: run build install test faults test-chart test-neon lint tools

run: build
	target/release/tokenloom --model-id $(MODEL_ID) --port $(PORT)

build: tools
	cargo build --release --locked

install: tools
	cargo install --locked --path .

test: lint
	$(call apt-install,qemu-user)
	cargo test --release --locked
	cargo run --release --locked --example stream -- $(TEST_MODEL) | grep Paris
	cargo run --release --locked --example steps -- $(TEST_MODEL) | grep 'instead:'
	$(VENV)/bin/pytest

# The long form of the fault suite, one test at a time, with its figures.
faults: tools
	PROPTEST_CASES=100000 cargo test --release --locked --lib -- how_tokens_cut_it damaged_bytes
	FAULTS_LONG=1 PROPTEST_CASES=5000 cargo test --release --locked --test suite -- \
		faults:: --nocapture --test-threads 1

test-chart: $(KUBERNETES)
	PATH="$(abspath $<)/bin:$$PATH" tests/chart.sh

# The kernels' unit tests on an emulated Graviton 2, from an x86 machine.
test-neon: export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER := aarch64-linux-gnu-gcc
test-neon: export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER := \
	qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu
test-neon: export CARGO_TARGET_DIR ?= $(abspath target/kernels)
test-neon: tools
	$(call apt-install,gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user)
	test -d "$$(rustc --print target-libdir --target $(ARM))" || rustup target add $(ARM)
	cd tests/kernels && cargo clippy --release --locked --target $(ARM) --all-targets -- -D warnings
	cd tests/kernels && cargo test --release --locked --target $(ARM)

lint: tools $(VENV)/installed
	{ cargo fmt --version && cargo clippy --version; } >/dev/null || rustup component add rustfmt clippy
	cargo fmt --check
	cargo clippy --release --locked --all-targets -- -D warnings
	cargo clippy --release --locked --no-default-features --lib --examples -- -D warnings
	RUSTDOCFLAGS='-D warnings' cargo doc --release --locked --no-deps --lib
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/ruff check
	$(VENV)/bin/mypy $(wildcard benches/*.py) tests/clients

tools:
	$(call apt-install,build-essential ca-certificates cmake curl libclang-dev)
	@command -v cargo >/dev/null || curl --proto =https -fsS https://sh.rustup.rs | sh -s -- -y

$(VENV)/installed: tests/clients/requirements.txt | tools
	$(call apt-install,python3-venv)
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --requirement $<
	@# It asks for an old huggingface_hub, and works with the new one.
	$(VENV)/bin/pip install --quiet --no-deps text-generation==0.7.0
	touch $@

$(KUBERNETES):
	micromamba create --yes --prefix $(abspath $@) --channel conda-forge \
		etcd kubernetes-client kubernetes-helm kubernetes-server
