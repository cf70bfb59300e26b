#!/usr/bin/env bash
# Builds each peer allocator as a shared library. Needs g++ and CUDA's headers, but no GPU.
#
#   pip install torch==2.11.0 librmm-cu13
#   benches/peers/build.sh [OUTPUT_FOLDER]      (default: target/peers)
#
# CUDA_HOME names the toolkit (default: /usr/local/cuda), PYTHON the interpreter that has the wheels.
set -euo pipefail

sources=$(cd "$(dirname "$0")" && pwd)
output=${1:-$sources/../../target/peers}
cuda=${CUDA_HOME:-/usr/local/cuda}
if [[ -d $cuda/targets/$(uname -m)-linux ]]; then
    cuda=$cuda/targets/$(uname -m)-linux
fi
if [[ ! -f $cuda/include/cuda_runtime_api.h ]]; then
    echo "error: no CUDA headers in $cuda/include; set CUDA_HOME" >&2
    exit 2
fi

package_folder() {
    "${PYTHON:-python3}" -c '
import importlib.util, sys
spec = importlib.util.find_spec(sys.argv[1])
if spec is None:
    print(f"error: the Python package {sys.argv[1]} is not installed", file=sys.stderr)
    sys.exit(2)
print(spec.submodule_search_locations[0])' "$1"
}

build() {
    local name=$1
    shift
    "${CXX:-g++}" -std=c++20 -O3 -DNDEBUG -Wall -Wextra -shared -fPIC -s \
        "$sources/$name.cpp" -o "$output/libpeer_$name.so" "$@" \
        -isystem "$cuda/include" -L"$cuda/lib" -L"$cuda/lib64" -Wl,-rpath,"$cuda/lib" -lcudart -Wl,-z,defs
}

torch=$(package_folder torch)
rmm=$(package_folder librmm)
logger=$(package_folder rapids_logger)
mkdir -p "$output"

build cuda_async
# Without the macro, which the wheel was built with, its headers deny expandable segments.
build pytorch -DPYTORCH_C10_DRIVER_API_SUPPORTED \
    -isystem "$torch/include" -isystem "$torch/include/torch/csrc/api/include" \
    -L"$torch/lib" -Wl,-rpath,"$torch/lib" -lc10 -lc10_cuda
build pytorch_pinned -isystem "$torch/include" -L"$torch/lib" -Wl,-rpath,"$torch/lib" \
    -Wl,--no-as-needed -lc10 -ltorch_cpu -ltorch_cuda
for resource in rmm rmm_arena; do
    build "$resource" -isystem "$rmm/include" -isystem "$rmm/include/rapids" -isystem "$logger/include" \
        -L"$rmm/lib64" -L"$logger/lib64" -Wl,-rpath,"$rmm/lib64:$logger/lib64" \
        -Wl,--no-as-needed -lrmm -lrapids_logger
done
