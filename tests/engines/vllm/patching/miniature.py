"""A vLLM of three files, with the lines that the patch goes between."""

from pathlib import Path

HEAD = "import logging\n\nlogger = logging.getLogger(__name__)\n"
FILES = {
    "__init__.py": "",
    "plugins/__init__.py": f"""{HEAD}

def load_general_plugins():
    global plugins_loaded
    plugins_loaded = True

    return "loaded"
""",
    "v1/worker/worker_base.py": f"""{HEAD}

class WorkerWrapperBase:
    vllm_config = worker = "é"

    def init_device(self):
        assert self.vllm_config is not None
""",
    "v1/engine/core.py": f"""{HEAD}

class EngineCore:
    def __init__(self, vllm_config):
        self.use_spec_decode = vllm_config.speculative_config is not None
        self.check_for_draft_tokens = (
            False
        )""",
}


def write_vllm(folder, newline="\n"):
    package = Path(folder) / "vllm"
    for name, text in FILES.items():
        (package / name).parent.mkdir(parents=True, exist_ok=True)
        (package / name).write_bytes(text.replace("\n", newline).encode())
    return package


def contents(folder):
    """Every file's bytes and mode, by name."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(f.relative_to(folder)): (f.read_bytes(), f.stat().st_mode) for f in files}
