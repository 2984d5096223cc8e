#!/usr/bin/env bash
# Compiles the kernels and the engine's step for TPUs and NVIDIA cards, on a Linux machine with none of them.
#
#   [CARDS='h100 a100'] tests/compile_check/run.sh [tpu|cuda] [pytest arguments]
#
# Each compiler gets a virtual environment of its own, made with $PYTHON. The mosaic backend needs that to be
# Python 3.12 or later. See docs/compile-check.md.
set -euo pipefail
cd "$(dirname "$0")/../.."

platforms=(tpu cuda)
if [[ ${1-} == tpu || ${1-} == cuda ]]; then
    platforms=("$1")
    shift
fi

# Without the first of these, libtpu asks a cloud metadata server which chips it has.
export TPU_SKIP_MDS_QUERY=1 TPU_ACCELERATOR_TYPE=v5litepod-4 TPU_WORKER_HOSTNAMES=localhost TPU_WORKER_ID=0
export ENABLE_RUNTIME_UPTIME_TELEMETRY=0 TPU_LOG_DIR=disabled ALLOW_MULTIPLE_LIBTPU_LOAD=1 JAX_PLATFORMS=cpu

install() {
    local platform=$1 venv=$2
    local pip=("$venv/bin/python" -m pip install --quiet --no-compile)
    "${PYTHON:-python3}" -m venv --clear "$venv"
    if [[ $platform == tpu ]]; then
        "${pip[@]}" --editable '.[tpu]' pytest pytest-xdist
    else
        # The plugin and ptxas are enough to compile: no driver, and none of CUDA's large libraries.
        "${pip[@]}" --editable . 'jax<=0.11.2' pytest pytest-xdist 'nvidia-cuda-nvcc==13.0.*' 'nvidia-nvvm==13.0.*'
        "${pip[@]}" "jax-cuda13-plugin==$("$venv/bin/python" -c 'import jaxlib; print(jaxlib.__version__)')"
    fi
    touch "$venv/installed"
}

status=0
for platform in "${platforms[@]}"; do
    venv=.venv-compile-$platform
    [[ $venv/installed -nt pyproject.toml ]] || install "$platform" "$venv"
    cards=("")
    [[ $platform == tpu ]] || read -ra cards <<< "${CARDS:-h100 a100 l40s b200 rtx5090}"
    for card in "${cards[@]}"; do
        echo "== $platform $card"
        COMPILE_CHECK_PLATFORM=$platform COMPILE_CHECK_CARD=$card \
            "$venv/bin/python" -m pytest -q -rfs tests/compile_check/check_*.py "$@" || status=$?
    done
done
exit $status
