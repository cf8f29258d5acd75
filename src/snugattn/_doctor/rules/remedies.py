"""Commands that mend things. Only validated names and parsed numbers go into them, since people paste them."""

import re
import shlex

from ..._compat.requirements import OLDEST_TORCH
from ..._hardware import releases, targets
from ..._hardware.releases import dotted, release
from .. import known
from ..snapshot import Snapshot
from .finding import Fix

_LAST_FOR_OLD_PYTHONS: dict[releases.Release, releases.Release] = {(3, 7): (1, 13), (3, 8): (2, 4), (3, 9): (2, 8)}


def driver_runs(snapshot: Snapshot, cuda: str | None) -> bool:
    """True too if that is not known."""
    driver, oldest = snapshot.driver, releases.oldest_driver(cuda, snapshot.python.system)
    if oldest and release(driver.version):
        return release(driver.version, 3) >= release(oldest, 3)
    return not release(driver.cuda) or release(driver.cuda, 1) >= release(cuda, 1)


class Remedies:
    def __init__(self, snapshot: Snapshot, python: str | None) -> None:
        self.snapshot = snapshot
        self.on_windows = snapshot.python.system == "win32"
        self.python = "python" if python is None else self._quoted(python)
        self.doctor = "snugattn doctor" if python is None else f"snugattn doctor --python {self.python}"

    def _quoted(self, word: str) -> str:
        if self.on_windows:
            return word if re.fullmatch(r"[\w.:\\-]+", word) else f'"{word}"'
        return shlex.quote(word)

    def pip(self, arguments: str) -> str:
        return f"{self.python} -m pip {arguments}"

    def setting(self, variable: str, value: str, command: str) -> list[str]:
        if self.on_windows:
            return [f'set "{variable}={value}"', command]
        return [f"{variable}={shlex.quote(value)} {command}"]

    def _from_torchs_index(self, what: str, tag: str, series: str | None, *others: str, whole: bool = False) -> Fix:
        """uv knows where each build is published. The companions must come from the same one."""
        names = ["torch", *dict.fromkeys(x for x in (*others, *known.COMPANIONS) if x in others or self._has(x))]
        wanted = " ".join([f'"torch=={series}.*"' if series else "torch", *names[1:]])
        again = "--reinstall" if whole else " ".join(f"--reinstall-package {name}" for name in names)
        install = f"{self.python} -m uv pip install {wanted} --torch-backend {tag} {again}"
        return Fix(what, [self.pip("install uv"), install])

    def _has(self, name: str) -> bool:
        return self.snapshot.package(name) is not None

    def torch(self) -> list[Fix]:
        """A build for these cards and this driver, of the same release if there is one."""
        snapshot, cards = self.snapshot, self.snapshot.nvidia_cards
        if not cards or snapshot.python.on_arm:
            return [self._from_torchs_index("Install the build of torch that suits this machine", "auto", None)]
        newest = _LAST_FOR_OLD_PYTHONS.get(release(snapshot.python.version), (99,))
        installed = release(snapshot.torch.version if snapshot.torch else None)
        choices = [
            (driver_runs(snapshot, build.cuda), series == installed, series, release(build.cuda), build.tag)
            for build in releases.BUILDS
            for series in (installed, min(build.last, newest))
            if max(build.first, release(OLDEST_TORCH)) <= series <= build.last and all(map(build.supports, cards))
        ]
        if not choices:
            what = "No current build of torch covers these cards on this Python. Change one of them, or build torch"
            return [Fix(what, [f"snugattn gpus {next(iter(cards))}"])]
        runs, _, series, cuda, tag = max(choices)
        what = f"Install torch {dotted(series)} for CUDA {dotted(cuda)}, which has code for {' and '.join(cards)}"
        fix = self._from_torchs_index(what, tag, dotted(series))
        if not runs:
            fix.what += f", and driver {releases.oldest_driver(dotted(cuda), snapshot.python.system)} or later"
        return [fix]

    def driver(self, oldest: str | None) -> Fix:
        what = f"Install NVIDIA's driver{f', version {oldest} or later' if oldest else ''}, restart, and check it"
        return Fix(what, ["nvidia-smi"])

    def _same_torch(self) -> tuple[str | None, str]:
        torch = self.snapshot.torch
        if torch is None:
            return None, "auto"
        tag = "cu" + "".join(map(str, release(torch.cuda))) if len(release(torch.cuda)) == 2 else "auto"
        return dotted(release(torch.version)) or None, "cpu" if torch.cpu_only else tag

    def reinstall(self, name: str) -> Fix:
        if name == "torch" or name.startswith("nvidia-"):
            series, tag = self._same_torch()
            what = "Install torch again, with the libraries that it pins"
            return self._from_torchs_index(what, tag, series, whole=True)
        return Fix(f"Install {name} again", [self.pip(f"install --force-reinstall --no-deps --no-cache-dir {name}")])

    def matching(self, name: str) -> list[Fix]:
        """A build of an extension for the installed torch, or none at all."""
        if name in ("xformers", *known.COMPANIONS):
            series, tag = self._same_torch()
            what = f"Install the {name} that was built with this torch"
            return [self._from_torchs_index(what, tag, series, name), *self.without(name)]
        return [self.rebuild(name), *self.without(name)]

    def rebuild(self, name: str) -> Fix:
        """A folder that pip does not list may share its name with a stranger's package, so that is not fetched."""
        package = self.snapshot.package(name)
        listed = package.record != "none" if package else name in known.WATCHED
        source = f"--no-binary {name} {name}" if listed else "."
        command = self.pip(f"install --force-reinstall --no-deps --no-build-isolation --no-cache-dir {source}")
        what = (
            f"Build {name} here{'' if listed else ', in its source folder'}, with the CUDA toolkit that matches torch"
        )
        if capabilities := ";".join(map(targets.dotted, self.snapshot.nvidia_cards)):
            what += ". That helps if its source supports the card"
            return Fix(what, self.setting("TORCH_CUDA_ARCH_LIST", capabilities, command))
        return Fix(what, [command])

    def without(self, name: str) -> list[Fix]:
        package = self.snapshot.package(name)
        if self.snapshot.source == "binary" or (package and package.record == "none"):
            return []
        what = f"Remove {name}, if your program can do without it"
        if name in known.ATTENTION:
            what = f"Remove {name}. Most programs then use PyTorch's attention, which snugattn.patch_torch() replaces"
        removal = Fix(what, [self.pip(f"uninstall {name}")])
        if name != "xformers":
            return [removal]
        return [Fix("Start the program with snugattn in xformers' place", ["snugattn run PROGRAM.py"]), removal]

    def other_attention(self, name: str | None) -> list[Fix]:
        if name is not None and name in known.ATTENTION:
            return [*self.without(name), self.matching(name)[0]]
        what = (
            "Call snugattn.attention there, or snugattn.patch_torch() at the start if the call is PyTorch's. To try it"
        )
        return [Fix(what, ["snugattn check"])]

    def more_evidence(self) -> list[Fix]:
        blocking = self.setting("CUDA_LAUNCH_BLOCKING", "1", f"{self.python} YOUR_PROGRAM.py")
        return [
            self.examine(),
            Fix("Get a traceback that ends at the kernel that failed, and pass all of it", blocking),
        ]

    def examine(self) -> Fix:
        return Fix("Examine the environment where it happened", [self.doctor])
