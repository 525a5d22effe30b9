#!/usr/bin/env bash
# Build a CPU-only SGLang for tests: sglang.sh DIR VERSION. SGLang's own files stay unmodified.
set -euo pipefail
dir=${1:?usage: sglang.sh DIR VERSION}
version=${2:?usage: sglang.sh DIR VERSION}
pins=$(cd "$(dirname "$0")" && pwd)/sglang-$version.txt

"${PYTHON:-python3}" -m venv "$dir"
python=$dir/bin/python
install() { "$python" -m pip install -q --no-compile -c "$pins" "$@"; }

install torch transformers tokenizers compressed-tensors openai openai-harmony meteorjson pillow \
  aiohttp blake3 dill distro einops fastapi gguf jsonschema msgspec numpy packaging \
  partial_json_parser prometheus-client psutil pybase64 pydantic python-multipart pyzmq \
  regex requests scipy sentencepiece setproctitle soundfile \
  tiktoken tqdm uvicorn uvloop xxhash zstandard
# Their own requirements would bring CUDA.
install --no-deps "sglang==$version" triton apache-tvm-ffi torchvision xgrammar

site=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
# torchvision's ops are built for CUDA and do not load beside this torch. SGLang only imports it.
: >"$site/torchvision/_meta_registrations.py"
cat >"$site/sgl_kernel.py" <<'PY'
"""Stands in for SGLang's compiled kernels: any name can be imported, and none called."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} is not built in this environment")

    return missing
PY
