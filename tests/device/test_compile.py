import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.device.check_oracle import DTYPES


@pytest.mark.parametrize("capability", [86, 90])
def test_every_kernel_compiles_to_one_variant_per_dtype_whatever_its_arguments(capability):
    compiled = subprocess.run(
        [sys.executable, "-m", "tests.device.compile_kernels", str(capability)],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        check=True,
    )
    variants = json.loads(compiled.stdout)
    assert [len(variants[name]) for name in ("check", "batch", "logits")] == [len(DTYPES), 1, 1]
    for variant in (each for kernel in variants.values() for each in kernel):
        assert variant["target"] == f"sm_{capability}"
        assert variant["cubin_bytes"] > 0
        assert variant["scratch_bytes"] == 0  # or each launch would allocate
    in_mode_off, guarded = sorted(variant["atomics"] for variant in variants["example"])
    assert in_mode_off == 0 < guarded
