"""Explains error messages: each kind of error in `error_patterns` has a rule in the table here."""

from collections.abc import Callable, Iterator

from .. import error_patterns
from ..snapshot import Failure, Snapshot
from . import blame, kernel_errors, loader_errors, missing_errors, system_errors
from .error_case import ErrorCase
from .finding import Finding
from .remedies import Remedies

_RULES: dict[str, Callable[[ErrorCase], Finding]] = {
    "amd-no-code": kernel_errors.amd_no_code,
    "torch-lacks-card": kernel_errors.torch_lacks_card,
    "no-dtype": kernel_errors.no_dtype,
    "no-code": kernel_errors.no_code,
    "card-refused": kernel_errors.card_refused,
    "card-too-old-for-triton": kernel_errors.card_too_old_for_triton,
    "triton-does-not-compile": kernel_errors.triton_does_not_compile,
    "card-too-new-for-triton": kernel_errors.card_too_new_for_triton,
    "no-operator": kernel_errors.no_operator,
    "out-of-resources": kernel_errors.out_of_resources,
    "invalid-argument": kernel_errors.invalid_argument,
    "strides": kernel_errors.strides,
    "out-of-memory": kernel_errors.out_of_memory,
    "bitsandbytes-cuda": loader_errors.bitsandbytes_cuda,
    "torch-dll": loader_errors.torch_dll,
    "cudnn-missing": loader_errors.cudnn_missing,
    "cudnn": loader_errors.cudnn,
    "old-system": loader_errors.old_system,
    "does-not-link": loader_errors.does_not_link,
    "numpy": loader_errors.numpy,
    "other-wheel": loader_errors.other_wheel,
    "no-attention": missing_errors.no_attention,
    "flash-attn-for-xformers": missing_errors.flash_attn_for_xformers,
    "flash-attn-not-built": missing_errors.flash_attn_not_built,
    "not-published": missing_errors.not_published,
    "old-torch": missing_errors.old_torch,
    "other-release": missing_errors.other_release,
    "missing": missing_errors.missing,
    "image-invalid": system_errors.image_invalid,
    "old-driver": system_errors.old_driver,
    "driver-broken": system_errors.driver_broken,
    "no-gpu": system_errors.no_gpu,
    "cpu-only": system_errors.cpu_only,
    "no-headers": system_errors.no_headers,
    "no-compiler": system_errors.no_compiler,
    "no-libcuda": system_errors.no_libcuda,
    "launcher-failed": system_errors.launcher_failed,
    "no-toolkit": system_errors.no_toolkit,
}


def explain(snapshot: Snapshot, remedies: Remedies, failure: Failure, tried: str | None = None) -> Finding | None:
    """The finding for a known error, or None. `tried` is the library under trial, if the error is from a live trial."""
    said = Failure(error_patterns.excerpt(failure.message), failure.frames)
    kind = error_patterns.kind_of(said.message)
    return None if kind is None else _RULES[kind](ErrorCase(snapshot, remedies, said, tried))


def _repeats(failure: Failure, other: Failure) -> bool:
    """Whether an error is a title, a summary or a quotation of another, which says more."""
    kind = error_patterns.kind_of(failure.message)
    if failure.frames or kind != error_patterns.kind_of(other.message):
        return False
    if kind in ("missing", "other-release"):  # these name their package in words
        return bool(other.frames) and failure.message.rpartition(": ")[2] in other.message
    owner, others_owner = blame.in_message(failure), blame.in_message(other)
    says_more = bool(other.frames) or (bool(others_owner), len(other.message)) > (bool(owner), len(failure.message))
    return says_more and owner in (None, others_owner)


def findings(snapshot: Snapshot, remedies: Remedies) -> Iterator[Finding]:
    """The findings of a text's errors. An unknown error is a fault only if no known one is."""
    known, unknown = [], []
    for failure in snapshot.failures:
        if finding := explain(snapshot, remedies, failure):
            known.append((Failure(error_patterns.excerpt(failure.message), failure.frames), finding))
        else:
            unknown.append(failure)
    # A repeat that leads to the same finding stays, and adds its evidence to that.
    explained = [
        finding
        for failure, finding in known
        if not any(finding.title != theirs.title and _repeats(failure, other) for other, theirs in known)
    ]
    # Programs try many optional imports at their start, so what is missing is less often the cause.
    yield from sorted(explained, key=lambda finding: finding.code == "missing")
    if unknown:
        is_alone = not any(finding.fault for finding in explained)
        last = unknown[-1]
        if not is_alone:  # an unrelated message may hold a password, and people paste the terminal too
            last = Failure(error_patterns.excerpt(last.message), last.frames)
        yield Finding(
            "unknown-error",
            None,
            f"The text has {'an' if is_alone else 'another'} error that the doctor does not know",
            blame.evidence(last) or ["its message is left out, since it may be private"],
            "It may be the program's own, and nothing to do with the install.",
            [remedies.examine()],
            fault=is_alone,
        )
