"""Builds the C++ module against the user's torch, once, in a process of its own that no call waits for."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

import torch

_NAME = "snugattn_calls"
_HERE, _TORCH = Path(__file__).parent, Path(torch.__file__).parent
# This goes on if the program ends first, so that short programs get the module too. A compiler that has failed leaves
# its log, and one that was killed does not. The temporary files have the shell's process id.
_SHELL = """
out=$1; shift
nice "$@" -o "$out.$$" 2>"$out.$$.log" && sync "$out.$$" && mv "$out.$$" "$out"
grep -q "error:" "$out.$$.log" && ! grep -q -e Killed -e "No space" "$out.$$.log" && mv "$out.$$.log" "$out.log"
rm -f "$out.$$" "$out.$$.log"
"""


def _command() -> list[str] | None:
    """The compiler's command, or None if this machine lacks what it takes."""
    compiler, headers = shutil.which(os.environ.get("CXX") or "g++"), Path(sysconfig.get_path("include"))
    if sys.platform != "linux" or compiler is None or not (headers / "Python.h").is_file():
        return None
    folders = headers, _TORCH / "include", _TORCH / "include/torch/csrc/api/include"
    return [
        *(compiler, str(_HERE / "calls.cpp"), "-std=c++20", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-w"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-isystem{folder}" for folder in folders),
        *(f"-L{_TORCH / 'lib'}", f"-Wl,-rpath,{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"),
    ]


def path() -> Path:
    """The module's place in the cache, which is named after all that its code depends on."""
    import platformdirs

    sources = [file.read_bytes() for file in (_HERE / "calls.cpp", *sorted(_HERE.glob("*.h")))]
    key = sources, torch.__version__, torch.version.git_version, sys.version, str(_TORCH), _command()
    name = hashlib.sha256(repr(key).encode()).hexdigest()[:32]
    return platformdirs.user_cache_path("snugattn", appauthor=False) / "native" / f"{name}.so"


def build(target: Path) -> None:
    """Waits until this process or another has built the module, or has failed to. A failure is not tried again."""
    if (command := _command()) is None:
        return
    import fcntl

    target.parent.mkdir(parents=True, exist_ok=True)
    with Path(f"{target}.lock").open("wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the shell holds it too, as its input
        if not target.exists() and not Path(f"{target}.log").exists():
            quiet = subprocess.DEVNULL
            shell = ["/bin/sh", "-c", _SHELL, "sh", str(target), *command]
            plain = os.environ | {"LC_ALL": "C"}
            subprocess.run(
                shell, stdin=lock, stdout=quiet, stderr=quiet, env=plain, start_new_session=True, check=False
            )
        fcntl.flock(lock, fcntl.LOCK_UN)  # a child that was forked meanwhile shares the lock, and would keep it


def load(target: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(_NAME, target)
    assert spec is not None
    return importlib.util.module_from_spec(spec)
