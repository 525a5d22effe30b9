"""python -m tests.emulated.ptx LIBRARY < PTX: build a kernel as a shared library for the host."""

import os
import subprocess
import sys

from tests.emulated.ptx import arithmetic, cooperation  # noqa: F401  (they register their rules)
from tests.emulated.ptx.parse import parse
from tests.emulated.ptx.thread import RULES, Thread

HERE = os.path.dirname(os.path.abspath(__file__))
SOURCE = """
#include "{here}/../driver/kernel.h"
#include "{here}/numbers.h"

static Pause resume(Thread *t) {{
  uint64_t *r = t->registers, scratch;
  char *at;
  switch (t->resume_at) {{ case 0:;
{body}
  }}
  return FINISHED;
}}

Kernel kernel = {{"{name}", resume, {registers}, {parameters}, {{{parameter_bytes}}}}};
"""


def translate(kernel):
    thread, lines = Thread(), []
    for statement in kernel.body:
        if isinstance(statement, str):
            lines.append(f"{statement}:;")
            continue
        try:
            code = RULES[statement.name](thread, statement)
        except (LookupError, NotImplementedError, TypeError, ValueError) as error:
            sys.exit(f"{kernel.name} needs a rule in {HERE} for {statement}: {error!r}")
        guard = statement.guard and thread.read(statement.guard, "pred")
        lines.append(f"if ({guard}) {{ {code} }}" if guard else code)
    return SOURCE.format(
        here=HERE,
        body="\n".join(lines),
        name=kernel.name,
        registers=len(thread.registers),
        parameters=len(kernel.parameter_bytes),
        parameter_bytes=", ".join(map(str, kernel.parameter_bytes)),
    )


def build(source, library):
    unfinished = f"{library}.{os.getpid()}"  # another process may be looking for the same one
    # Unoptimized: most kernels take longer to compile than they ever run.
    flags = ["-O0", "-fwrapv", "-w", "-shared", "-fPIC"]
    command = ["gcc", *flags, "-xc", "-", "-o", unfinished, "-lm"]
    subprocess.run(command, input=source, text=True, check=True)
    os.replace(unfinished, library)


if __name__ == "__main__":
    build(translate(parse(sys.stdin.read())), sys.argv[1])
