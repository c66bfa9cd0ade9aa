# Peers and checkers are installed under target/tools, with micromamba and pip.
tools := justfile_directory() / "target/tools"
nccl_oldest := "2.18.3"
nccl_newest := "2.32.7"
# With these variables, NCCL's own transport serves ranks that are threads on one GPU.
threads_on_one_gpu := "NCCL_HOME=" + quote(tools / "nccl" / nccl_newest / "nvidia/nccl") + " NCCL_MULTI_RANK_GPU_ENABLE=1 NCCL_NVLS_ENABLE=0 CUDA_DEVICE_MAX_CONNECTIONS=32"

[private]
default:
    @just --list --unsorted

# Everything that CI runs
ci: test lint test-without-cuda test-wheels test-torch test-cluster test-llama test-python

# The tests that need only Rust and a C/C++ compiler
test:
    cargo test

# Formatting, lints, docs, feature sets and generated files
lint: lint-rust lint-other-workspaces lint-python check-generated

[private]
lint-rust:
    cargo fmt --all --check
    cargo clippy --workspace --all-targets --features nccl-sys/bindgen,rankwise-header/cbindgen -- -D warnings
    cargo clippy -p rankwise-cli --no-default-features -- -D warnings
    # What candle turns on. The version is pinned because there is no toolkit to ask.
    cargo check -p rankwise --features cudarc/dynamic-linking,cudarc/cuda-12080
    RUSTDOCFLAGS="-D warnings" cargo doc --workspace --no-deps

[private]
lint-other-workspaces: (conda "mpich" "mpich")
    for folder in backends/mpi fuzz; do cargo fmt --check --manifest-path $folder/Cargo.toml || exit; done
    just mpi-cargo mpich clippy --release --locked -- -D warnings
    cargo clippy --locked --manifest-path fuzz/Cargo.toml --target-dir target -- -D warnings

[private]
lint-python: (conda "lint" "ruff mypy")
    "{{ tools }}/lint/bin/ruff" format --check
    "{{ tools }}/lint/bin/ruff" check
    "{{ tools }}/lint/bin/mypy"

[private]
check-generated: (generate-bindings "target/bindings.rs") (header "target/rankwise_plugin.h")
    diff -u crates/rankwise-backend/include/rankwise_plugin.h target/rankwise_plugin.h
    diff -u crates/nccl-sys/src/bindings.rs target/bindings.rs

# Check a plugin with a device of its own, from a program that has no CUDA in it
test-without-cuda:
    cargo test -p rankwise-cli --no-default-features --test cli simulated_accelerator

# Load NVIDIA's oldest supported and newest NCCL; needs no GPU
test-wheels: (wheel nccl_oldest) (wheel nccl_newest)
    RANKWISE_TEST_WHEELS="{{ tools }}/nccl" cargo test --test device -- --ignored wheels

# Test against real PyTorch
test-torch: torch
    RANKWISE_TEST_PYTHON="{{ tools }}/torch/bin/python" cargo test --workspace --lib --test host --test device --test faults -- --ignored pytorchs

# Test under torchrun, both MPIs and Slurm, and across network namespaces; needs root, Slurm and libclang
test-cluster: torch mpi-plugins
    cargo build --workspace --bin rankwise --example train
    cargo test --workspace --test cluster -- --ignored --test-threads 1 --skip llama

# Build the mpi plugin for Open MPI and for MPICH, into target/tools/*/plugin; needs libclang
mpi-plugins: (conda "openmpi" "openmpi=5") (conda "mpich" "mpich")
    for mpi in openmpi mpich; do \
        just mpi-cargo $mpi clean -q --release -p mpi-sys -p mpi -p rankwise-mpi && \
        just mpi-cargo $mpi build --release --locked && \
        install -D target/mpi/release/librankwise_mpi.so -t "{{ tools }}/$mpi/plugin" || exit; \
    done

# Install the program, the libraries and the plugins from outside the checkout; tests what is committed
test-install:
    tests/install

# Build ncclx and cuda-ipc, and mpi if there is an mpicc, and put them beside the installed `rankwise`
install-plugins folder=`dirname "$(command -v rankwise || echo "${CARGO_HOME:-$HOME/.cargo}/bin/rankwise")"`:
    #!/usr/bin/env bash
    set -euo pipefail
    built=${CARGO_TARGET_DIR:-target}
    cargo build --release --locked -p rankwise-ncclx -p rankwise-cuda-ipc
    install -vD -t {{ quote(folder) }} "$built"/release/librankwise_{ncclx,cuda_ipc}.so
    if command -v "${MPICC:-mpicc}" > /dev/null; then
        mpi=(--release --manifest-path backends/mpi/Cargo.toml --target-dir "$built/mpi")
        # Cargo does not notice another MPI.
        cargo clean -q "${mpi[@]}" -p mpi-sys -p mpi -p rankwise-mpi
        cargo build --locked "${mpi[@]}"
        install -vD -t {{ quote(folder) }} "$built/mpi/release/librankwise_mpi.so"
    else
        echo "left out mpi: there is no mpicc; set MPICC to build it" >&2
    fi

# Fuzz the store's server (`store`), the reader of dumps (`dump`) or the tcp backend's handshake (`tcp`)
fuzz target seconds="60":
    command -v cargo-fuzz > /dev/null || cargo install --locked cargo-fuzz
    mkdir -p target/corpus/{{ target }}
    cargo fuzz run --sanitizer none --target-dir target/fuzz {{ target }} target/corpus/{{ target }} fuzz/seeds -- -max_total_time={{ seconds }} -timeout=10

# Compare the tensor-parallel Llama example with Python's transformers, and run it across network namespaces; needs root, and downloads 270 MB
test-llama: torch
    "{{ tools }}/torch/bin/python" -m pip install -q transformers
    RANKWISE_TEST_PYTHON="{{ tools }}/torch/bin/python" cargo test --example llama -- --ignored tokens_of_transformers
    cargo build --workspace --example llama
    cargo test --workspace --test cluster -- --ignored llama

# Test the wheel, also with PyTorch's own suite; on conda-forge's PyTorch, or on that version from PyPI
test-python version="": (python-env version)
    cargo build -p rankwise-acme
    "{{ tools }}/python{{ version }}/bin/python" -m pytest -q
    "{{ tools }}/python{{ version }}/bin/python" python/tests/pytorch_suite.py

# Build rankwise-candle's tests for CUDA, with conda-forge's toolkit; without `--no-run`, run them too
test-candle-gpu flags="" compute_cap="90": (conda "cuda" "cuda-version=13.0 cuda-nvcc cuda-cudart-dev cuda-nvrtc-dev cuda-driver-dev libcublas-dev libcurand-dev")
    scripts/with-cuda "{{ tools }}/cuda" {{ compute_cap }} cargo test --release --target-dir target/cuda -p rankwise-candle --features cuda --test tensors --example pipeline --example llama {{ flags }} -- --ignored on_nccl --test-threads 1

# The tests that need a GPU, on `all`, `cuda-ipc`, `nccl`, an NCCL's version or its folder; `own` is NCCL's transport within a machine
test-gpu on="all" transport="sockets":
    #!/usr/bin/env bash
    set -euo pipefail
    on={{ quote(on) }}
    case $on in
        all | cuda-ipc | nccl) ;;
        */*) NCCL_HOME=$(realpath -e "$on") && export NCCL_HOME ;;
        2.*) just wheel "$on" && export NCCL_HOME="{{ tools }}/nccl/$on/nvidia/nccl" || exit ;;
        *) echo "give all, cuda-ipc, nccl, a version such as {{ nccl_newest }}, or a folder with a slash" >&2 && exit 2 ;;
    esac
    scripts/gpu-bundle target/gpu
    if [ "$on" != cuda-ipc ]; then scripts/gpu-test target/gpu nccl {{ quote(transport) }}; fi
    if [ "$on" = cuda-ipc ] || [ "$on" = all ]; then scripts/gpu-test target/gpu cuda-ipc; fi

# Jobs with random operations, groups and faults
soak jobs="1000" seed="0":
    SOAK_JOBS={{ jobs }} SOAK_SEED={{ seed }} cargo test --test soak

# Seconds from each fault to its last error; add `--ignored on_nccl` on a GPU
bench-faults *flags="--skip leaks":
    rm -f target/fault-times
    RANKWISE_TEST_TIMES="$PWD/target/fault-times" cargo test --release --test faults -- --test-threads 1 {{ flags }}
    sort -k2,2 -k1,1nr target/fault-times | awk '!seen[$2]++'

# Compare shm with Open MPI and MPICH; see `just bench --help`
bench *flags:
    cargo build --release --bin rankwise --bin patterns --bin plot
    python3 benches/host.py target/release/rankwise "{{ tools }}" {{ flags }}

# Compare tcp with Open MPI and Gloo over loopback; see `just bench-tcp --help`
bench-tcp *flags: torch
    cargo build --release --bin rankwise
    python3 benches/tcp.py target/release/rankwise "{{ tools }}" {{ flags }}

# Compare `dist.all_reduce` and a DDP step with Gloo, on CPUs; see docs/performance.md for a GPU
bench-python version="": (python-env version)
    "{{ tools }}/python{{ version }}/bin/python" benches/pytorch_backend.py

# Compare the mpi plugin with the bare MPI call across two network namespaces; needs root
bench-link: mpi-plugins
    cargo build --release --bin link-overhead
    scripts/two-machines benches/link/run target/release/link-overhead "{{ tools }}"

# The store's load with many ranks, and the time to join beside PyTorch's server
bench-scale ranks="128 1024": torch
    cargo run --release --bin scale -- "{{ tools }}/torch/bin/python" {{ ranks }}

# Compare the host's cost and the latency on a GPU with bare NCCL, cudarc and PyTorch; python3 must have PyTorch
bench-gpu *flags: (wheel nccl_newest)
    cargo build --release --bin rankwise --bin gpu-overhead --bin gpu-latency
    python3 benches/gpu.py target/release {{ flags }}; status=$?; {{ threads_on_one_gpu }} target/release/gpu-latency && exit $status

# Compare cuda-ipc with Gloo, NCCL and a bare prototype; needs nvcc, and python3 must have PyTorch
bench-shared-gpu *flags:
    cargo build --release --bin rankwise --bin shared-gpu --lib -p rankwise-cli -p rankwise-benches -p rankwise-cuda-ipc
    python3 benches/shared_gpu.py target/release {{ flags }}

# A link's GPU memory and bandwidth at several sizes, with ranks that share a GPU
bench-gpu-link: (wheel nccl_newest)
    cargo build --release --bin rankwise --bin gpu-link --lib -p rankwise-cli -p rankwise-benches -p rankwise-cuda-ipc
    for ctas in 1 2 4 8 64; do echo link_max_ctas=$ctas $({{ threads_on_one_gpu }} target/release/gpu-link link_max_ctas=$ctas); done
    for mib in 16 64 128 256; do echo link_staging_mib=$mib $(target/release/rankwise run --ranks 2 --backend cuda-ipc target/release/gpu-link link_staging_mib=$mib); done

# What a hook costs a step, and each hook's bytes and loss
bench-hooks file="LICENSE-APACHE":
    cargo build --release --bin rankwise --bin hook-overhead --example train
    target/release/rankwise run --ranks 2 target/release/hook-overhead
    for hook in allreduce f16 bf16 powersgd; do echo $hook $(target/release/examples/train --ranks 2 --hook $hook {{ file }} | grep -v bigram); done

# Compare one backend linked and loaded as a plugin
bench-plugin:
    cargo build --release -p rankwise-benches
    target/release/plugin-overhead target/release/libshm_plugin.so

# Write nccl-sys's bindings again; needs libclang
bindings: (generate-bindings "crates/nccl-sys/src/bindings.rs")

# Write the plugin ABI's C header again
header file="crates/rankwise-backend/include/rankwise_plugin.h":
    cargo run -q -p rankwise-header --features cbindgen > target/header.new
    mv target/header.new {{ file }}

# Compile the GPU kernels again
kernels clang="clang":
    for file in $(git ls-files '*.cu' ':!benches' ':!tests/src'); do {{ clang }} -x cuda --cuda-device-only --cuda-gpu-arch=sm_60 -nocudainc -nocudalib -O2 -S $file -o ${file%.cu}.ptx || exit; done

[private]
generate-bindings file: (wheel nccl_newest)
    cargo run -q -p nccl-sys --features bindgen -- "{{ tools }}/nccl/{{ nccl_newest }}/nvidia/nccl/include/nccl.h" > target/bindings.new
    rustfmt --edition 2024 < target/bindings.new > {{ file }}

[private]
wheel version:
    test -d "{{ tools }}/nccl/{{ version }}" || python3 -m pip install -q --no-deps --target "{{ tools }}/nccl/{{ version }}" nvidia-nccl-cu12=={{ version }}

# conda's mpicc wants conda's compiler unless it is told otherwise.
[private]
mpi-cargo mpi command *flags:
    OMPI_CC=cc MPICH_CC=cc MPICC="{{ tools }}/{{ mpi }}/bin/mpicc" cargo {{ command }} --manifest-path backends/mpi/Cargo.toml --target-dir target/mpi {{ flags }}

[private]
python-env version: torch
    #!/usr/bin/env bash
    set -euo pipefail
    env="{{ tools }}/python{{ version }}"
    if [ -z "{{ version }}" ]; then
        "{{ tools }}/torch/bin/python" -m venv --system-site-packages "$env"
    else
        "{{ tools }}/torch/bin/python" -m venv "$env"
        "$env/bin/pip" install -q torch=={{ version }} numpy
    fi
    "$env/bin/pip" install -q pytest expecttest transformers
    "$env/bin/pip" install -q --no-deps --force-reinstall .

[private]
torch: (conda "torch" "python=3.12 pytorch-cpu numpy")

[private]
conda name packages:
    test -d "{{ tools }}/{{ name }}/bin" || micromamba create -yq -p "{{ tools }}/{{ name }}" -c conda-forge {{ packages }}
