#!/usr/bin/env bash
# Build a CPU-only vLLM for tests: vllm.sh DIR VERSION. Needs pip, g++ and AVX2.
# The official wheel gives the Python code, unmodified. It has no CPU kernels, so the few that a
# dense float32 model needs are compiled from the sdist; MoE, Mamba, MLA and int8 raise if called.
set -euo pipefail
dir=${1:?usage: vllm.sh DIR VERSION}
version=${2:?usage: vllm.sh DIR VERSION}
pins=$(cd "$(dirname "$0")" && pwd)/vllm-$version.txt

"${PYTHON:-python3}" -m venv "$dir"
dir=$(cd "$dir" && pwd)
python=$dir/bin/python
install() { "$python" -m pip install -q --no-compile -c "$pins" "$@"; }

install torch 'setuptools>=77.0.3,<81' setuptools-scm setuptools-rust wheel numpy
# The two variables let pip read the sdist's metadata without building anything.
VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$version \
  "$python" -m pip download -q --no-deps --no-binary vllm --no-build-isolation -d "$dir" "vllm==$version"
source=$dir/vllm-$version
tar xzf "$source.tar.gz" -C "$dir" "vllm-$version/csrc" "vllm-$version/requirements"
(
  install -r "$source/requirements/common.txt" torch numba triton
  install --no-deps --only-binary vllm "vllm==$version"
) &
installing=$!

site=$("$python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
headers=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
cd "$source/csrc/cpu"
# Head sizes 32, 64 and 128 only: each one costs compile time.
sed -i -E 's/^(HEAD_DIMS_32 =).*/\1 [32, 64, 128]/; s/^(HEAD_DIMS_16 =).*/\1 []/' generate_cpu_attn_dispatch.py
"$python" generate_cpu_attn_dispatch.py >/dev/null
# vLLM uses torch's own matmul when it finds no op of this name.
sed -i 's/"create_onednn_mm_handler(/"no_onednn_mm_handler(/' torch_bindings.cpp
cat >stub.cpp <<'CPP'
#include <stdexcept>
extern "C" void not_built() { throw std::runtime_error("kernel left out of this test build"); }
CPP
printf '%s.cpp\n' cpu_attn torch_bindings utils spec_decode_utils cpu_isa activation layernorm pos_encoding stub |
  xargs -P2 -n1 g++ -c -std=c++20 -O1 -w -fPIC -fopenmp -mavx2 -mf16c \
    -DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED \
    -I.. -I"$headers" -I"$site/torch/include" -I"$site/torch/include/torch/csrc/api/include"
link() {
  g++ -shared -fopenmp ./*.o -o C.so -L"$site/torch/lib" -ltorch -ltorch_cpu -lc10 \
    '-Wl,-rpath,$ORIGIN/../torch/lib' "$@"
}
link
# Point every kernel that was left out at the stub.
mapfile -t left_out < <(LD_LIBRARY_PATH=$site/torch/lib ldd -r C.so 2>&1 |
  awk '/^undefined symbol: _Z/ {print "-Wl,--defsym=" $3 "=not_built"}' | sort -u)
link "${left_out[@]}"
wait $installing
# vLLM picks one of these names by CPU model; AVX2 code runs on all of them.
for name in _C _C_AVX2 _C_AVX512; do cp C.so "$site/vllm/$name.abi3.so"; done
cd "$dir"
rm -rf "$source" "$source.tar.gz"
