"""Fresh Python processes, for what a process settles only once."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

TESTS = Path(__file__).parent.parent
# Collections that scan torch's objects, as it loads and again at exit, take a quarter of a short child's time.
_RARE_COLLECTIONS = "import atexit, gc; gc.set_threshold(1_000_000); atexit.register(gc.freeze)\n"


def start(*arguments, **variables):
    """Triton compiles there, whatever it does here. A variable of None is removed."""
    paths = [variables.pop("PYTHONPATH", None), TESTS, os.environ.get("PYTHONPATH")]
    variables = {"TRITON_INTERPRET": None, "PYTHONPATH": os.pathsep.join(str(p) for p in paths if p), **variables}
    environment = {name: str(value) for name, value in (os.environ | variables).items() if value is not None}
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, *arguments], env=environment, stdout=pipe, stderr=pipe, text=True)


def finish(child, code=0):
    """(standard output, standard error)."""
    try:
        output, errors = child.communicate(timeout=900)
    finally:
        child.kill()
    assert child.returncode == code, output + errors
    return output, errors


def run_code(source, **variables):
    return finish(start("-c", _RARE_COLLECTIONS + textwrap.dedent(source), **variables))[0]
