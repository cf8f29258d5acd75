"""Rules for errors in which a program does not find a package, or a name in one."""

from ..._hardware.releases import release
from .. import error_patterns, known_packages
from . import blame, packages
from .error_case import ErrorCase
from .finding import Finding, Fix

_NAMED = {
    r"named \W?torch\b": "torch",
    r"named \W?torchvision": "torchvision",
    r"named \W?torchaudio": "torchaudio",
    r"triton": "triton",
    r"bitsandbytes": "bitsandbytes",
    r"named \W?xformers": "xformers",
    r"named \W?sageattn3": "sageattn3",
    r"named \W?flash_attn_(interface|3)|FLASH_ATTN_3|Flash ?Attention ?3": "flash-attn-3",
    r"(?i)flash": "flash-attn",
}
# The attention functions of release 2, which our drop-in has. Those of release 1 were called "unpadded".
_IN_OUR_FLASH_ATTN = r"(name|attribute) '(_wrapped)?_?flash_attn_(?!unpadded)\w*(func|kvcache|ward)'"
_IN_OUR_SAGEATTENTION = r"(name|attribute) 'sageattn(_varlen|_qk_int8_pv_fp(8_cuda(_sm90)?|16_(cuda|triton)))?'"
_OTHER_PYTHON = "If it is installed, the program runs in another Python."


def _missing_torch(case: ErrorCase) -> Finding:
    shell = case.remedies.shell
    if any(frame.package in ("pip", "setuptools") for frame in case.failure.frames):
        cause = "pip builds a package in an empty environment, where the package's setup script does not find torch."
        fix = Fix("Build it beside the installed torch", [shell.pip("install --no-build-isolation PACKAGE")])
        return case.finding("build-isolation", None, "A package's build cannot see torch", cause, [fix])
    fixes = [Fix("See which Python this is", [shell.evaluate("import sys; print(sys.executable)")])]
    return case.finding(
        "torch-missing", "torch", "torch is not installed", _OTHER_PYTHON, fixes + case.remedies.torch()
    )


def _install_fixes(case: ErrorCase, name: str) -> list[Fix]:
    """Fixes that install a package, and leave torch alone."""
    remedies, shell = case.remedies, case.remedies.shell
    if name == "triton":
        return remedies.triton()
    if name in ("xformers", "bitsandbytes", *known_packages.COMPANIONS):
        return remedies.matching(name)[:1]
    if name == "sageattention":
        triton = remedies.triton()[0] if shell.on_windows else Fix("Its Triton comes with torch", [])
        install = shell.pip("install --no-deps sageattention")
        first = Fix(f"Install SageAttention 1, which needs Triton. {triton.what}", [install, *triton.commands])
        return [first, remedies.wheel(name, "release 2, which is faster")]
    if name != "flash-attn":
        return remedies.matching(name)[:2]
    if remedies.on_amd or remedies.before_ampere:
        return []
    what = "Install it, on an RTX 30, an A100 or a later card. If it finds no wheel, it compiles for an hour or more"
    built = Fix(
        what, [shell.pip("install ninja packaging psutil"), shell.pip("install --no-build-isolation flash-attn")]
    )
    return [remedies.wheel(name)] if shell.on_windows else [built, remedies.wheel(name)]


def missing(case: ErrorCase) -> Finding:
    name = next((name for pattern, name in _NAMED.items() if case.says(pattern)), "sageattention")
    if name == "torch":
        return _missing_torch(case)
    # A program that cannot import SageAttention says that it is missing, whatever the reason.
    if name == "sageattention" and case.snapshot.package(name) and not case.snapshot.package(*known_packages.TRITONS):
        name = name if case.says("No module") else "triton"
    package = case.remedies.triton_name if name == "triton" else name
    fixes = _install_fixes(case, name)
    if name == "triton":
        fixes.append(case.start_again("Switch off torch.compile and SageAttention, which need it"))
    elif name in (*known_packages.ATTENTION, "sageattn3"):
        change = "Choose PyTorch's attention if the program has it: sdpa, or ComfyUI without its --use-...-attention"
        fixes.append(case.start_again(change))
    cause = f"It is not installed, or it does not import. {_OTHER_PYTHON}"
    if name == "triton" and case.remedies.shell.on_windows:
        cause = "On Windows it is a separate package, triton-windows, which torch does not bring."
    finding = case.finding("missing", package, f"The program needs {package}", cause, fixes)
    probing = any(frame.function == "_is_triton_available" for frame in case.failure.frames)  # xformers prints this
    # Some programs list at their start what they can do without.
    listing = case.says("is not (installed|available)") and not (case.failure.frames or case.says("Error"))
    if not case.tried and (probing or listing or error_patterns.CARRIES_ON.search(case.failure.message)):
        finding.title = f"The program carries on without {package}"
        return finding.as_note()
    if name == "flash-attn-3":  # only for a program that stops without it: some that merely prefer it misread it
        finding.fixes = case.remedies.with_drop_in(name, finding.fixes)
    return finding


def flash_attn_not_built(case: ErrorCase) -> Finding:
    cause = (
        "PyPI has only its source. Its setup looks for a wheel for exactly this torch, CUDA and Python, and otherwise "
        "compiles, which needs the CUDA toolkit, tens of gigabytes of memory and often hours."
    )
    fixes = [case.remedies.wheel("flash-attn")]
    return case.finding("not-built", "flash-attn", "flash-attn could not be built", cause, fixes)


def not_published(case: ErrorCase) -> Finding:
    wanted, shell = case.says(r"found for (torchvision|torchaudio|triton|xformers)"), case.remedies.shell
    name = wanted[1] if wanted else "torch"
    cause = (
        "The index has no wheel of it for this Python and system. A new Python gets wheels late, an old or 32-bit one "
        "gets none, and each of torch's indexes has only some releases."
    )
    fixes = [Fix("Use a 64-bit Python that the wanted release supports. To see this one", [f"{shell.python} -VV"])]
    if name == "triton" and case.snapshot.python.system != "linux":
        cause = "The package triton is for Linux only. On Windows it is called triton-windows."
        fixes = case.remedies.triton() if case.snapshot.python.system else fixes
    return case.finding("not-published", name, f"pip finds no {name} for this Python", cause, fixes)


def _other_triton(case: ErrorCase) -> Finding:
    remedies, caller = case.remedies, blame.deepest_package(case.failure)
    if caller == "bitsandbytes" or (caller is None and case.says(r"triton\.ops")):
        return packages.bitsandbytes_too_old(blame.evidence(case.failure), remedies)
    if caller in (None, "torch"):
        cause = "Each release of torch goes with one release of Triton, whose inner names it uses."
        title = "Triton does not match torch"
        return case.finding("triton-mismatch", remedies.triton_name, title, cause, remedies.triton())
    cause = "It uses a name that this release of Triton does not have. Either may be the one that is out of step."
    fixes = (
        [*remedies.triton(), *remedies.matching(caller)] if caller in known_packages.EXTENSIONS else remedies.triton()
    )
    return case.finding("other-release", caller, f"{caller} was written for another Triton", cause, fixes)


def other_release(case: ErrorCase) -> Finding:
    module = case.says(r"(?:from|module|named) \W?(triton|flash_attn|sageattention)")
    name = known_packages.canonical(module[1] if module else "triton")
    if case.says("is not a package"):
        return packages.shadowed(name, blame.evidence(case.failure), case.remedies)
    if name == "triton":
        return _other_triton(case)
    if name == "sageattention":
        cause = "The program needs SageAttention 2. Installing it by name gives release 1."
        fixes = [case.remedies.wheel(name, "release 2"), case.remedies.rebuild(name)]
        if case.says(_IN_OUR_SAGEATTENTION):
            fixes = case.remedies.with_drop_in(name, fixes)
        return case.finding("too-old", name, "sageattention is too old for this program", cause, fixes)
    cause = "The program uses a name that another release of it has."
    fixes = [case.remedies.wheel(name, "the release that the program asks for"), *case.remedies.without(name)]
    if case.says(_IN_OUR_FLASH_ATTN):
        fixes = case.remedies.with_drop_in(name, fixes)
    return case.finding("other-release", name, f"The program was written for another {name}", cause, fixes)


def old_torch(case: ErrorCase) -> Finding:
    needed = max((first for name, first in error_patterns.NEW_IN_TORCH.items() if case.says(f"'{name}'")), key=release)
    cause = f"The program uses something that came with torch {needed}."
    return case.finding("too-old", "torch", "torch is too old for this program", cause, case.remedies.torch(needed))


def no_attention(case: ErrorCase) -> Finding:
    return packages.no_attention("xformers", blame.evidence(case.failure), case.remedies)


def flash_attn_for_xformers(case: ErrorCase) -> Finding:
    cause = "xformers uses an installed flash-attn, and refuses to import beside a release outside its own range."
    remedies = case.remedies
    fixes = [*remedies.without("flash-attn"), remedies.wheel("flash-attn", "a release in that range")]
    return case.finding("other-release", "flash-attn", "xformers refuses this release of flash-attn", cause, fixes)
