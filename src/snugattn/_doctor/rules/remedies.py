"""Builds the fixes' commands. Only validated names and parsed numbers go into them, since people paste them.

No command may leave an environment worse than it was. So torch comes only from the index of a named build, whatever
is tied to torch moves with it, and a package is fetched by name only in the version that is installed.
"""

import re

from ..._compat.requirements import OLDEST_TORCH
from ..._hardware import releases, targets
from ..._hardware.releases import Release, dotted, release
from .. import known_packages
from ..snapshot import Snapshot
from . import torch_builds
from .finding import Fix
from .shell import Shell

NAME_THE_CARD = 'snugattn doctor ... --gpu "RTX 3060"'

_XFORMERS = '"xformers<0.0.36"'  # later ones leave attention to mslk, of which PyPI has only a placeholder
_ANY_NVIDIA = {"GTX 16, RTX 20 or later": ["sm_75", "sm_120"], "GTX 900, GTX 10 or Volta": ["sm_52", "sm_61", "sm_70"]}
_WHEELS = {"sageattention": "woct0rdho/SageAttention on GitHub publishes them"}  # where Windows wheels are found
_AGAIN = "install --force-reinstall --no-deps"


class Remedies:
    def __init__(self, snapshot: Snapshot, python: str | None) -> None:
        self.snapshot = snapshot
        self.shell = Shell(snapshot.python, python)
        self.torch_release = release(snapshot.torch.version if snapshot.torch else None)
        self.amd_targets = list(dict.fromkeys(x.target for x in snapshot.cards if x.target and "gfx" in x.target))
        self.on_amd = not snapshot.nvidia_cards and bool(self.amd_targets or (snapshot.torch and snapshot.torch.hip))
        self.before_ampere = any(int(card[3:]) < 80 for card in snapshot.nvidia_cards)
        triton = snapshot.package(*known_packages.TRITONS)
        self.triton_name = triton.name if triton else releases.triton_package(snapshot.python.system)

    def _has(self, name: str) -> bool:
        return self.snapshot.package(name) is not None

    # torch, and what is released with it.

    def _install_torch(self, what: str, index: str, version: Release, *libraries: str) -> Fix:
        """A fix that installs torch and its companions with uv, which knows where each build is published.

        A pasted text may not list the companions, so there both are assumed. `libraries` are installed again too. They
        are named one by one, since uv's --reinstall would also upgrade NumPy.
        """
        series = version[:2]
        wanted = {"torch": f'"torch=={dotted(version)}{".*" * (version == series)}"'}
        for name in known_packages.COMPANIONS:
            if (self._has(name) or self.snapshot.source == "text") and series >= (2,):
                wanted[name] = f'"{name}{releases.companion(name, series)}"'
        again = " ".join(f"--reinstall-package {name}" for name in (*wanted, *libraries))
        commands = self.shell.uv(f"install {' '.join(wanted.values())} --torch-backend {index} {again}")
        if series != self.torch_release:
            if self._has("triton-windows") and (triton := self._triton_for(series)):
                commands.append(self.shell.pip(f"install {triton}"))
            tied = [
                name for name in known_packages.EXTENSIONS if name not in known_packages.COMPANIONS and self._has(name)
            ]
            what += f". {', '.join(tied)} may then need a build for it" * bool(tied)
        return Fix(what, commands)

    def _for_nvidia(self, cards: list[str], words: str, oldest: str) -> list[Fix]:
        choice = torch_builds.for_nvidia(self.snapshot, cards, oldest)
        if choice is None:
            return []
        what = f"Install torch {dotted(choice.torch)} for CUDA {choice.build.cuda}, {words}"
        if not torch_builds.driver_runs(self.snapshot, choice.build.cuda):
            what += f", and driver {releases.oldest_driver(choice.build.cuda, self.snapshot.python.system)} or later"
        return [self._install_torch(what, choice.build.tag, choice.torch)]

    def amd_torch(self) -> list[Fix]:
        what = "Install the torch that AMD builds for this card, as ROCm's documentation says. Then check its targets"
        fixes = [Fix(what, [self.shell.evaluate("import torch; print(torch.cuda.get_arch_list())")])]
        covered = not self.amd_targets or set(self.amd_targets) & set(releases.ROCM_TARGETS)
        if covered and not self.shell.on_windows and torch_builds.newest_torch(self.snapshot) >= releases.ROCM_TORCH:
            rocm = releases.ROCM_INDEXES[-1]
            what = f"On Linux, install torch {dotted(releases.ROCM_TORCH)} for ROCm {rocm}"
            fixes.insert(0, self._install_torch(what, f"rocm{rocm}", releases.ROCM_TORCH))
        return fixes

    def torch(self, oldest: str = OLDEST_TORCH) -> list[Fix]:
        """Fixes that install torch `oldest` or later for these cards and this driver. They try to keep its release."""
        snapshot, cards = self.snapshot, list(self.snapshot.nvidia_cards)
        if self.on_amd:
            return self.amd_torch()
        if cards:
            what = "No current build of torch covers these cards on this Python. Change one of them, or build torch"
            fixes = self._for_nvidia(cards, f"which has code for {' and '.join(cards)}", oldest)
            return fixes or [Fix(what, ["snugattn gpus"])]
        if snapshot.python.system == "darwin":
            names = " ".join(["torch", *filter(self._has, known_packages.COMPANIONS)])
            return [
                Fix("Install the newest torch, which has no CUDA on macOS", [self.shell.pip(f"install -U {names}")])
            ]
        # uv's own choice goes by the driver alone, and is the CPU's build for an AMD card on Windows.
        name_it = Fix("The right build depends on the card. Name it", [NAME_THE_CARD])
        guesses = (self._for_nvidia(x, f"if the card is NVIDIA's {words}", oldest) for words, x in _ANY_NVIDIA.items())
        fixes = [*(fix for fixes in guesses for fix in fixes), name_it]
        # Elsewhere, a scan that finds no card means that there is none. On Windows it does not find AMD's.
        if snapshot.source == "machine" and not self.shell.on_windows and not (snapshot.torch and snapshot.torch.cuda):
            newest = min(torch_builds.newest_torch(snapshot), releases.BUILDS[-1].last)
            fixes.insert(0, self._install_torch("No card was found, so install torch for the CPU", "cpu", newest))
        return fixes

    def same_torch(self) -> tuple[str, Release] | None:
        """The index and the version of the installed torch, if it is a published build for this vendor's cards."""
        torch = self.snapshot.torch
        index = torch and (torch.hip or not self.on_amd) and torch_builds.index_of(torch)
        return (index, release(torch.version, 3)) if torch and index else None

    def _for_this_torch(self, name: str) -> Fix:
        """A fix that installs xformers, torchvision or torchaudio from the index of the installed torch."""
        same, what = self.same_torch(), f"Install the {name} that was built with this torch"
        if same is None or same[1] < (2,):
            what += ". For the command, pass the doctor the output of this too"
            return Fix(what, [f"{self.shell.python} -m torch.utils.collect_env"])
        index, version = same
        wanted = _XFORMERS if name == "xformers" else f'"{name}{releases.companion(name, version[:2])}"'
        torch = f'"torch=={dotted(version)}{".*" * (len(version) < 3)}"'
        options = f"--torch-backend {index} --reinstall-package {name} --only-binary {name}"
        return Fix(what, self.shell.uv(f"install {torch} {wanted} {options}"))

    def driver(self, oldest: str | None) -> Fix:
        what = f"Install NVIDIA's driver{f', version {oldest} or later' if oldest else ''}, restart, and check it"
        return Fix(what, ["nvidia-smi"])

    # Triton.

    def _triton_for(self, torch: Release) -> str | None:
        """The requirement for the Triton of a release of torch, if that Triton is published for this system."""
        version, (first, last) = releases.triton_of(dotted(torch)), releases.WINDOWS_TRITONS
        if version is None or (self.shell.on_windows and not first <= release(version) <= last):
            return None
        return f'"{releases.triton_package(self.snapshot.python.system)}=={version}.*"'

    def triton(self, again: bool = False) -> list[Fix]:
        """Fixes that install the Triton that goes with torch. `again` installs it even if it is there."""
        install, name = _AGAIN if again else "install", releases.triton_package(self.snapshot.python.system)
        if self.snapshot.python.system == "darwin":
            return [
                Fix("Triton has no build for macOS. Switch off what needs it, and start again", [self.shell.program])
            ]
        if self.on_amd and not self.shell.on_windows:  # its Triton has another name, and comes with it
            return [self.reinstall("torch")] if self.same_torch() else self.amd_torch()
        if not self.torch_release:
            pairs = ", ".join(f"{releases.triton_of(f'2.{minor}')} for 2.{minor}" for minor in range(6, 15))
            commands = [self.shell.evaluate("import torch; print(torch.__version__)")]
            what = f"Install the Triton that goes with torch, putting for X.Y {pairs}"
            return [Fix(what, [*commands, self.shell.pip(f'{install} "{name}==X.Y.*"')])]
        if requirement := self._triton_for(self.torch_release):
            return [Fix("Install the Triton that goes with torch", [self.shell.pip(f"{install} {requirement}")])]
        fixes = self.torch()
        fixes[0].what = f"No {name} is known for this torch, so change torch and run the doctor again. {fixes[0].what}"
        return fixes

    # Other packages.

    def _published(self, name: str) -> str | None:
        """The requirement for the installed version, unless PyPI has something else under that name."""
        package = self.snapshot.package(name)
        if name in known_packages.UNPUBLISHED or package is None or package.record == "none":
            return name if name == "flash-attn" and package is None else None
        version = re.match(r"[0-9]+(\.[0-9]+)*(\.post[0-9]+)?(?=\+|$)", package.version or "")
        if version is None or (name == "sageattention" and release(version[0]) >= (2,)):  # PyPI has only release 1
            return None
        return f'"{name}=={version[0]}"'

    def wheel(self, name: str, *more: str) -> Fix:
        """A fix that installs a downloaded wheel for this torch and Python. `more` is what else its name must show."""
        torch, python = self.snapshot.torch, dotted(release(self.snapshot.python.version))
        cuda = dotted(release(torch.cuda if torch else None, 1))
        built_for = [
            f"torch {dotted(self.torch_release)}" if self.torch_release else "your torch",
            f"CUDA {cuda}" if cuda else "its CUDA",
            *more,
            f"Python {python}" if python else "your Python",
        ]
        what = f"Download and install the wheel of {name} for {', '.join(built_for[:-1])} and {built_for[-1]}"
        what += f". {_WHEELS[name]}" if name in _WHEELS and self.shell.on_windows else ""
        return Fix(what, [self.shell.pip(f"{_AGAIN} WHEEL.whl")])

    def reinstall(self, name: str) -> Fix:
        if name == "torch" or name.startswith("nvidia"):
            if same := self.same_torch():
                libraries = [x.name for x in self.snapshot.in_use if x.name.startswith("nvidia-") or "rocm" in x.name]
                if not libraries and same[0].startswith("cu") and not self.shell.on_windows:
                    libraries = [f"nvidia-cudnn-{same[0][:4]}"]  # the one that other packages most often overwrite
                return self._install_torch("Install torch again, with the libraries that it pins", *same, *libraries)
            what = "Install torch again, in the way that it was first installed. To see its build"
            return Fix(what, [f"{self.shell.python} -m torch.utils.collect_env"])
        package, requirement = self.snapshot.package(name), self._published(name)
        if name in ("xformers", *known_packages.COMPANIONS):
            return self._for_this_torch(name)
        if requirement is None or (package and "+" in (package.version or "")) or name == "flash-attn":
            return self.matching(name)[0]
        return Fix(f"Install {name} again", [self.shell.pip(f"{_AGAIN} --no-cache-dir {requirement}")])

    def upgrade(self, name: str) -> Fix:
        """A fix that upgrades a package to its newest release that allows the installed torch."""
        torch, what = self.snapshot.torch, f"Upgrade {name}, and leave torch as it is"
        if torch and len(version := release(torch.version, 3)) == 3 and torch.version.split("+")[0] == dotted(version):
            return Fix(what, [self.shell.upgrade(name, keeping=f"torch=={dotted(version)}")])
        return Fix(what, [self.shell.pip(f"install --upgrade --no-deps {name}")])

    def matching(self, name: str) -> list[Fix]:
        """Fixes that install an extension's build for the installed torch, or else remove the extension."""
        if name in ("xformers", *known_packages.COMPANIONS):
            return [self._for_this_torch(name), *self.without(name)]
        if name == "bitsandbytes":
            return [self.upgrade(name), *self.without(name)]
        fixes = [self.wheel(name), self.rebuild(name)]
        # Few people on Windows have a compiler, and few wheels of an unknown package exist.
        return [*(fixes if self.shell.on_windows or name in known_packages.WATCHED else fixes[1:]), *self.without(name)]

    def rebuild(self, name: str) -> Fix:
        requirement, cards = self._published(name), list(self.snapshot.nvidia_cards)
        has_source = requirement is not None and name != "sageattention"
        source = f"--no-binary {name} {requirement}" if has_source else "."
        place = "here" if has_source else "in its source folder"
        what = f"Build {name} {place}, with the {'ROCm' if self.on_amd else 'CUDA toolkit'} that matches torch"
        variables = {"TORCH_CUDA_ARCH_LIST": ";".join(map(targets.dotted, cards))} if cards else {}
        if name == "flash-attn":  # it would download a wheel, and has a variable of its own for the cards
            variables = {"FLASH_ATTENTION_FORCE_BUILD": "TRUE"}
        what += ". That helps if its source supports the card" * bool(cards)
        command = self.shell.pip(f"{_AGAIN} --no-build-isolation --no-cache-dir {source}")
        return Fix(what, self.shell.with_variables(command, **variables))

    def without(self, name: str) -> list[Fix]:
        """Fixes that remove a package or, for xformers, put `snugattn run` in its place."""
        package = self.snapshot.package(name)
        if self.snapshot.source == "binary" or (
            package.record == "none" if package else name not in known_packages.WATCHED
        ):
            return []
        what = f"Remove {name}, if your program can do without it"
        if name in known_packages.ATTENTION:
            what = f"Remove {name}. Most programs then use PyTorch's attention"
        fixes = [Fix(what, [self.shell.pip(f"uninstall {name}")])]
        return self.with_drop_in(name, fixes) if name == "xformers" else fixes

    # snugattn in their place.

    def _runs_snugattn(self) -> bool | None:
        """Whether this Python and torch are new enough for snugattn's attention. None if that is not known."""
        python = release(self.snapshot.python.version)
        if () < python < known_packages.OLDEST_PYTHON or () < self.torch_release < release(OLDEST_TORCH):
            return False
        return bool(python and self.torch_release) or None

    def _needs_snugattn(self) -> str:
        versions = f", on Python {dotted(known_packages.OLDEST_PYTHON)} and torch {OLDEST_TORCH} or later"
        return f"It must be installed in the same environment{versions * (not self._runs_snugattn())}"

    def with_drop_in(self, name: str, fixes: list[Fix]) -> list[Fix]:
        """Adds the fix that runs the program with our drop-in for a package. It leads if it is known to work here."""
        runs = self._runs_snugattn()
        if runs is False or self.snapshot.source == "binary":
            return fixes
        option = "" if name == "xformers" else f" --provide {known_packages.module(name)}"
        what = f"Start the program with snugattn in the place of {name}. {self._needs_snugattn()}"
        place = 0 if runs else 1
        return [*fixes[:place], Fix(what, [f"{self.shell.snugattn} run{option} PROGRAM.py"]), *fixes[place:]]

    def other_attention(self, name: str | None) -> list[Fix]:
        if name is not None and name in known_packages.ATTENTION:
            return [*self.without(name), self.matching(name)[0]]
        if self._runs_snugattn() is False:
            return [Fix("Change the sizes as above, or use another attention, and start again", [self.shell.program])]
        what = "Call snugattn.attention there, or snugattn.patch_torch() at the start if the call is PyTorch's"
        return [Fix(f"{what}. {self._needs_snugattn()}. To try it", [f"{self.shell.snugattn} check"])]

    # More evidence.

    def more_evidence(self) -> list[Fix]:
        blocking = self.shell.with_variables(self.shell.program, CUDA_LAUNCH_BLOCKING="1")
        what = "Get a traceback that ends at the kernel that failed, and pass all of it"
        return [self.examine(), Fix(what, blocking)]

    def examine(self) -> Fix:
        return Fix("Examine the environment where it happened", [self.shell.doctor])
