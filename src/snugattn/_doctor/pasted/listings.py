"""The packages that a text lists: pip's and conda's tables, collect_env, and what xformers says of itself."""

import re

from ..._hardware.releases import dotted, release
from ..._hardware.targets import in_order, of_arch_list
from .. import known
from ..snapshot import Library, Package, Torch
from . import facts
from .facts import VERSION, first

_NAME = r"(?P<name>[A-Za-z][\w.-]{0,60})"
_CONDA_ROW = re.compile(rf"^(?:\[conda\] )?{_NAME} (?P<version>{VERSION}) [a-z_]*\d[\w.]*(?: \S+)?$", re.MULTILINE)
_PIP_ROW = re.compile(rf"^(?:\[pip3?\] )?{_NAME}(?:==| )(?P<version>{VERSION})(?: (?:/|[A-Z]:\\).*)?$", re.MULTILINE)
_BUILT_FOR = rf"built for:\s+PyTorch ({VERSION}) with CUDA (\w+) \(you have ({VERSION})\)"
_MOST_PACKAGES = 200


def _xformers(text: str, package: Package) -> bool:
    """Adds what xformers.info or the warning on import says. False if there is neither."""
    warning = re.search(_BUILT_FOR, text)
    torch = warning[1] if warning else first(text, rf"^build\.torch_version: ({VERSION})")
    cuda = warning[2] if warning else first(text, r"^build\.cuda_version: (\w+)")
    if torch is not None:
        package.needs.torch, package.needs.cuda = facts.xformers_built_for(package.version, torch, cuda or "")
    python = first(text, r"^build\.python_version: (3\.\d+)", r"Python (3\.\d+)[.\d]* \(you have")
    if python is not None and (0,) < release(package.version, 3) < (0, 0, 31):  # later ones serve several Pythons
        package.needs.python = f"=={python}.*"
    if targets := of_arch_list(first(text, r"^build\.env\.TORCH_CUDA_ARCH_LIST: (.{1,200})") or ""):
        package.libraries = [Library("its TORCH_CUDA_ARCH_LIST", {" ".join(targets): 1})]
    operators = re.findall(r"^memory_efficient_attention\.(?!triton)\S+: (\w+)", text, re.MULTILINE)
    if "xFormers can't load C++/CUDA extensions" in text:
        package.no_attention = "on import it warns: xFormers can't load C++/CUDA extensions"
    elif operators and "available" not in operators:
        package.no_attention = f"xformers.info lists all {len(operators)} compiled attention operators as unavailable"
    elif not operators and re.search(r"^xFormers \d.*\n(?:\S+: .*\n){0,40}?is_triton_available", text, re.MULTILINE):
        package.no_attention = "xformers.info lists no attention operator"
    return bool(torch or operators or package.no_attention)


def packages(text: str) -> list[Package]:
    """Only the watched ones: a table has no reliable start or end, and a log has many lines like its rows."""
    found: dict[tuple[str, str, str], Package] = {}
    for pattern in (_PIP_ROW, _CONDA_ROW):
        for row in pattern.finditer(text):
            name, version = known.canonical(row["name"]), row["version"]
            if name not in known.WATCHED or row["name"] in ("functorch", "PyTorch") or len(found) >= _MOST_PACKAGES:
                continue
            package = Package(name, version, "pip" if pattern is _PIP_ROW else "conda")
            if name != "torch":
                package.needs.torch, package.needs.cuda = facts.built_for(version)
            found.setdefault((name, package.record, dotted(release(version, 9))), package)
    listed = list(found.values())
    xformers = next((package for package in listed if package.name == "xformers"), None)
    if _xformers(text, described := xformers or Package("xformers")) and xformers is None:
        listed.append(described)
    return listed


def torch(text: str, listed: list[Package]) -> Torch | None:
    warning = re.search(_BUILT_FOR, text)
    version = (
        first(text, rf"^(?:PyTorch|pytorch)[ .]version: ({VERSION})")
        or (warning and warning[3])
        or next((package.version for package in listed if package.name == "torch"), None)
    )
    targets = first(text, r"PyTorch install supports CUDA capabilities ((?:\w+ ?){1,30})")
    if version is None and targets is None:
        return None
    found = facts.torch(version or "of unknown version")
    found.targets = in_order((targets or "").split())
    cuda, hip = (first(text, rf"^{maker} used to build PyTorch: (\S+)") for maker in ("CUDA", "ROCM"))
    conda_build = first(text, rf"\bpytorch {VERSION} (\S+)") or ""
    found.hip = hip if release(hip) else found.hip
    found.cuda = cuda if release(cuda) else found.cuda or first(conda_build, r"cuda(\d\d\.\d)")
    found.cpu_only |= not found.cuda and not found.hip and (cuda in ("None", "Could") or "cpu" in conda_build)
    sees = first(text, r"^Is CUDA available: (True|False)", r"^pytorch\.cuda: (available|not)")
    found.sees_gpu = None if sees is None else sees in ("True", "available")
    return found
