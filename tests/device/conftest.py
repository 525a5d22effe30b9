import os
import sys

# Triton chooses between its compiler and its interpreter when it is imported.
assert "triton" not in sys.modules or os.environ.get("TRITON_INTERPRET") == "1", (
    "triton was imported before the device tests could ask for its interpreter"
)
os.environ["TRITON_INTERPRET"] = "1"
