"""Error messages that have a known cause."""

import re
from collections.abc import Callable
from typing import NamedTuple

from ..._hardware import cards
from .. import known
from ..snapshot import Failure, Snapshot
from . import blame, coverage, packages, platform
from .finding import Finding, Fix
from .remedies import Remedies


class Case(NamedTuple):
    snapshot: Snapshot
    remedies: Remedies
    failure: Failure
    tried: str | None  # the library, if this was a live trial

    def finding(self, code: str, package: str | None, title: str, cause: str, fixes: list[Fix], *more: str) -> Finding:
        return Finding(code, package, title, [*blame.evidence(self.failure), *more], cause, fixes)

    def unclear(self, title: str, why: str) -> Finding:
        cause = f"The evidence is not enough to name the package. {why}"
        return self.finding("not-enough", None, title, cause, self.remedies.more_evidence())


def _torch_facts(snapshot: Snapshot) -> list[tuple[bool, str]]:
    return [found for card in snapshot.nvidia_cards if (found := coverage.of_torch(snapshot, card))]


def _no_code_suspect(case: Case) -> tuple[str | None, list[str]]:
    """CUDA keeps a launch's error until someone asks, so an innocent operation of torch's often raises it."""
    snapshot, failure = case.snapshot, case.failure
    facts = _torch_facts(snapshot)
    if any(not has_code for has_code, _ in facts):
        return "torch", []
    cleared = [f"torch is not at fault: {words}" for _, words in facts[:1]]
    if blame.brings_kernels(deepest := blame.deepest(failure)):
        return deepest, cleared
    if not facts:
        return case.tried or ("torch" if blame.relevant(failure) else None), []
    lacking = (x.package for x in coverage.findings(snapshot, case.remedies) if x.code == "no-code")
    return case.tried or blame.deepest_extension(failure) or next(lacking, None), cleared


def _no_kernel_image(case: Case) -> Finding:
    package, cleared = _no_code_suspect(case)
    if package is None:
        why = "Some extension has no code for the card, and the traceback does not show which."
        finding = case.unclear("A kernel has no code for this card", why)
        finding.evidence += cleared
        return finding
    cause = f"{package} launched a kernel that was not built for this card. Each package has its own list of cards."
    fixes = coverage.fixes_for_card(package, case.remedies)
    if package == "torch" and not _torch_facts(case.snapshot):
        cause = (
            "An operation of torch's raised it, so torch's build is the likeliest cause. The evidence is not enough "
            "to be sure: the card or the build is unknown, and the next operation may report an extension's failure."
        )
        fixes = [*case.remedies.more_evidence(), *fixes]
    return case.finding("no-code", package, f"{package} has no code for this card", cause, fixes, *cleared)


def _shared_memory(case: Case) -> list[str]:
    known_cards = [(card, cards.ARCHITECTURES.get(target)) for target, card in case.snapshot.nvidia_cards.items()]
    return [f"{card} allows {found.shared_bytes:,} bytes for each block" for card, found in known_cards if found]


def _too_large(case: Case, code: str, owner: str | None, title: str, cause: str) -> Finding:
    package = case.tried or owner
    fixes = case.remedies.other_attention(package)
    return case.finding(code, package, title.format(package or "your program"), cause, fixes, *_shared_memory(case))


def _invalid_argument(case: Case) -> Finding:
    failure = case.failure
    if "Triton Error" in failure.message or any(frame.package == "triton" for frame in failure.frames):
        cause = (
            "Most likely its tiles need more shared memory than the card has, or its grid has more than 65,535 blocks "
            "on an axis. Smaller blocks, fewer stages or a smaller batch avoid that."
        )
        return _too_large(
            case, "launch-refused", blame.deepest(failure), "The card refused a Triton kernel of {}", cause
        )
    places = " ".join(f"{frame.file} {frame.function}" for frame in blame.relevant(failure)[:3]).lower()
    if not case.tried and not re.search("attention|attn|fmha|xformers", places + failure.message):
        why = "No attention library is among the deepest frames."
        if any(frame.function == "backward" for frame in failure.frames):
            why += " In backward, the usual cause is an attention kernel too large for the card."
        return case.unclear("A kernel's launch was refused", why)
    if "configuration" in failure.message:
        cause = "Most likely batches x heads is above 65,535, the most blocks that a grid has on its later axes."
    else:
        cause = (
            "Most likely its kernel for this head size needs more shared memory than the card has. Consumer cards "
            "have 99 KiB or less, and backward needs more than forward, so inference works and training fails."
        )
    title = "The card refused an attention kernel of {}"
    return _too_large(case, "launch-refused", blame.kernel_owner(failure), title, cause)


def _out_of_resources(case: Case) -> Finding:
    cause = "Its tiles were chosen for a larger card. Smaller blocks or fewer stages make it fit."
    if found := re.search(
        r"resource: ([a-z ]{1,40}), Required: (\d{1,9}), Hardware limit: (\d{1,9})", case.failure.message
    ):
        cause = f"It needs {int(found[2]):,} of {found[1]}, and the card has {int(found[3]):,}. {cause}"
    title = "A Triton kernel of {} does not fit the card"
    return _too_large(case, "out-of-resources", blame.deepest(case.failure), title, cause)


def _no_operator(case: Case) -> Finding:
    first, *lines = case.failure.message.splitlines()
    reasons = [
        line for line in dict.fromkeys(lines) if not re.match(r"(query|key|value|attn_bias|p) ?:|.*because:", line)
    ]
    shape = [line for line in lines if line.startswith("query")][:1]
    if unbuilt := [line for line in (first, *reasons) if "wasn't build with CUDA" in line]:
        return packages.no_attention("xformers", [*blame.evidence(case.failure), *unbuilt[:1]], case.remedies)
    cause = "Each of its kernels refused this dtype, head size or mask on this card."
    fixes = case.remedies.other_attention("xformers")
    if any("device=cpu" in line for line in reasons):
        cause = "The tensors are on the CPU, where xformers has no attention. Move the model to the GPU."
        fixes = [*case.remedies.without("xformers"), case.remedies.examine()]
    return case.finding(
        "no-operator", "xformers", "xformers has no kernel for this call", cause, fixes, *shape, *reasons[:6]
    )


def _strides(case: Case) -> Finding:
    package = case.tried or blame.kernel_owner(case.failure)
    cause = (
        "It assumes one memory layout for its inputs or their gradients, and got another. Calling .contiguous() on the "
        "query, key and value may help. The message may ask for a report to PyTorch whoever raised it."
    )
    title = f"A kernel of {package or 'an attention library'} rejects these strides"
    return case.finding("strides", package, title, cause, case.remedies.other_attention(package))


def _does_not_link(case: Case) -> Finding:
    message = case.failure.message
    package = "torchvision" if "torchvision::" in message else blame.deepest(case.failure) or case.tried
    if package is None or package in known.CLIENTS:
        return case.unclear("A native library does not load", "It was built for other versions than those installed.")
    if package == "torch" or package.startswith("nvidia"):
        cause = (
            "It found another version of one of its libraries than it was built with. Another package may have "
            "replaced it, or LD_LIBRARY_PATH leads to another CUDA or MKL."
        )
        return case.finding(
            "torch-libraries", "torch", "torch does not load", cause, [case.remedies.reinstall("torch")]
        )
    other = (
        "Python" if re.search(r"symbol: _?Py", message) else "CUDA" if re.search("libcu|cudart", message) else "torch"
    )
    cause = f"It asks for something that the installed {other} does not have."
    fixes = [case.remedies.reinstall(package)] if other == "Python" else case.remedies.matching(package)
    return case.finding(f"other-{other.lower()}", package, f"{package} was built for another {other}", cause, fixes)


def _old_driver(case: Case) -> Finding:
    fixes = [case.remedies.driver(None), *case.remedies.torch()]
    if "toolchain" in case.failure.message:
        cause = "A driver compiles only PTX that is no newer than itself."
        return case.finding("ptx-too-new", blame.deepest(case.failure), "The driver is too old", cause, fixes)
    return case.finding("driver-too-old", None, "The driver is too old", "torch's CUDA does not start on it.", fixes)


def _cpu_only(case: Case) -> Finding:
    title, cause = "torch is a CPU-only build", "The program asked for a GPU, which this build cannot use."
    return case.finding("torch-without-gpu", "torch", title, cause, case.remedies.torch())


def _no_compiler(case: Case) -> Finding:
    return platform.no_compiler("triton", blame.evidence(case.failure), case.remedies)


def _no_attention(case: Case) -> Finding:
    return packages.no_attention("xformers", blame.evidence(case.failure), case.remedies)


def _out_of_memory(case: Case) -> Finding:
    fix = Fix("See what holds the card's memory", ["nvidia-smi"])
    finding = case.finding(
        "out-of-memory", None, "The card ran out of memory", "That is no fault of the install.", [fix]
    )
    finding.fault = False
    return finding


_KNOWN: dict[str, Callable[[Case], Finding]] = {
    r"no kernel image|no kernel found to launch|^FATAL: .{0,200} is for sm": _no_kernel_image,
    r"No operator found": _no_operator,
    r"out of resource": _out_of_resources,
    r"(CUDA|Triton).{0,300}invalid (configuration )?argument": _invalid_argument,
    r"[Ss]tride.{0,200}ASSERT|(AssertionError|not correctly aligned).{0,200}stride|Expected .{0,80}stride": _strides,
    r"undefined symbol|DLL load failed|WinError 12[67]|libcu\w+\.so.{0,10}: cannot open|torchvision::\w+ does not": (
        _does_not_link
    ),
    r"driver on your system is too old|driver version is insufficient|unsupported toolchain": _old_driver,
    r"Torch not compiled with CUDA": _cpu_only,
    r"Failed to find C compiler|Python\.h: No such file": _no_compiler,
    r"(has no attribute|cannot import name) 'memory_efficient_attention'|mslk could not be imported": _no_attention,
    r"out of memory": _out_of_memory,
}


def explain(case: Case) -> Finding | None:
    return next((rule(case) for pattern, rule in _KNOWN.items() if re.search(pattern, case.failure.message)), None)
