"""Turns a snapshot into findings. The rules are pure, so any broken install can be tested from a value."""

from collections.abc import Iterator

from ..snapshot import Snapshot
from . import errors, gpu_code, packages, platform, trials
from .finding import Finding, Fix
from .remedies import NAME_THE_CARD, Remedies

# For the code of an observed error, the other codes of findings from the files that would explain it.
_MISMATCHES = ("shadowed", "damaged", "other-python", "other-torch", "other-cuda", "other-abi")
_ACCOUNTED_FOR_BY = {
    "no-code": ("part-no-code",),
    "no-operator": ("no-code",),
    "trial-error": (*_MISMATCHES, "no-code"),
    "trial-crash": (*_MISMATCHES, "no-code"),
    **dict.fromkeys(("no-attention", "other-torch", "other-cuda", "other-abi"), _MISMATCHES),
    **dict.fromkeys(("torch-libraries", "torch-dll", "other-cudnn"), (*_MISMATCHES, "library-path")),
    "gpu-unseen": ("driver-too-old", "driver-broken"),
}
# The findings about a library that its drop-in gets around: it is absent, does not load, or its kernels fail.
_DROP_IN_HELPS = (
    *("missing", "not-built", "damaged", "other-python", "other-torch", "other-cuda", "other-abi", "old-system"),
    *("no-attention", "no-code", "no-dtype", "launch-refused", "out-of-resources", "strides"),
    *("trial-error", "trial-wrong", "trial-crash", "trial-hang"),
)


def _gaps(snapshot: Snapshot, remedies: Remedies, explained: bool) -> Iterator[Finding]:
    """Notes on what could not be judged, and how to get the missing evidence."""

    def gap(title: str, evidence: list[str], *fixes: Fix) -> Finding:
        return Finding("not-enough", None, title, evidence, "The evidence is not enough to say more.", [*fixes], False)

    name_it = Fix("Name the card, which nvidia-smi -L shows", [NAME_THE_CARD])
    if unknown := [card.name for card in snapshot.cards if card.target is None]:
        yield gap("A card's architecture is not known, so its code was not checked", unknown, name_it)
    if (
        snapshot.source == "binary"
        and not snapshot.cards
        and any(gpu_code.targets(p.libraries) for p in snapshot.packages)
    ):
        yield gap("No card was found, so the GPU code was not checked", [], name_it)
    if snapshot.source != "text" or explained:
        return
    lacking = {"the card": snapshot.cards, "torch's build": snapshot.torch, "the driver": snapshot.driver.version}
    evidence = [f"it does not show {what}" for what, found in lacking.items() if not found]
    collect = Fix("Pass the error together with the output of", [f"{remedies.shell.python} -m torch.utils.collect_env"])
    yield gap(
        "The text has no error, and cannot show what extensions were built for", evidence, remedies.examine(), collect
    )


def _joined(observed: list[Finding], read: list[Finding]) -> list[Finding]:
    """Merges the findings of `observed` errors with those `read` from the files.

    The observed ones come first. Each is folded into the finding from the files that explains it, if there is one.
    """
    leading: list[Finding] = []
    for seen in observed:
        codes = (seen.code, *_ACCOUNTED_FOR_BY.get(seen.code, ()))
        same = next((x for x in (*read, *leading) if x.package == seen.package and x.code in codes), seen)
        same.evidence = list(dict.fromkeys(same.evidence + seen.evidence))
        if seen.fault and not same.fault and same.code == seen.code:
            same.title = seen.title
        same.fault |= seen.fault
        leading += [same] * all(same is not x for x in leading)
    named = [finding for finding in leading if finding.code not in ("not-enough", "unknown-error")]
    rest = [finding for finding in (*read, *leading) if all(finding is not x for x in named)]
    return named + rest


def diagnose(snapshot: Snapshot, python: str | None = None) -> list[Finding]:
    """The findings, with the likeliest cause first and notes last. `python` is the executable that commands name."""
    remedies = Remedies(snapshot, python)
    read = [finding for rules in (platform, gpu_code, packages) for finding in rules.findings(snapshot, remedies)]
    observed = [*errors.findings(snapshot, remedies), *trials.findings(snapshot, remedies)]
    read.sort(key=lambda finding: finding.code == "torch-too-old")  # it stops nothing but snugattn
    found = _joined(observed, read)
    found += _gaps(snapshot, remedies, bool(observed) or any(finding.fault for finding in read))
    for finding in found:
        if finding.package in ("flash-attn", "sageattention") and finding.code in _DROP_IN_HELPS:
            finding.fixes = remedies.with_drop_in(finding.package, finding.fixes)
        finding.fixes = [remedies.shell.completed(fix) for fix in finding.fixes]
    return sorted(found, key=lambda finding: not finding.fault)
