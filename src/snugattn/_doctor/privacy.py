"""Anonymises a snapshot for publishing. It keeps only text that it recognises, and leaves all other text out."""

import itertools
import re

from msgspec.structs import replace

from . import error_patterns, paths
from .snapshot import Card, Failure, Frame, Snapshot

_CARD_WORD = re.compile(
    r"NVIDIA|GeForce|Tesla|Quadro|TITAN|GRID|Jetson|AGX|Orin|Thor|DGX|Spark|AMD|Radeon(\(TM\))?|Instinct|Intel|Arc"
    r"|[GR]TX?|RX|PRO|AI|Ti|SUPER|XTX?|GRE|X|Xp|V|VII|D|Ada|Blackwell|Generation|Laptop|Mobile|GPU|with|Max-Q|Design"
    r"|Graphics|Series|Workstation|Server|Edition|SFF|PCIe|NVL|HBM3e?|\((Pascal|Maxwell|TM)\)|\(?(sm_|gfx)[0-9a-f]{2,4}\)?"
    r"|[A-Z]{0,2}\d{1,4}(Ti|[A-Z]{1,2})?(-(SXM\d?|PCIE|\d{1,3}GB))*",
    re.IGNORECASE,
)
_VERSION = re.compile(r"[\d.]+((a|b|rc|\.?post|\.?dev)\d+)*")
_BUILD_TAG = re.compile(
    r"\+(\.?((cu|rocm|rocmsdk|torch|pt|nv|post|rc|a)[\d.]*\d|cpu|xpu|andhigher|cxx11abi(TRUE|FALSE)|(git)?[0-9a-f]{7,9}))+",
    re.IGNORECASE,
)
_IMPORTING = re.compile(r"(<frozen importlib\.\w+> \w+|__init__\.py import_module)")
_TELLING_WORD = re.compile("attention|attn|fmha", re.IGNORECASE)


def _version(version: str) -> str:
    """A version with only the known forms of local tag, since a builder may put anything there."""
    public = _VERSION.match(version)
    if public is None:
        return "of unknown version"
    tag = _BUILD_TAG.match(version, public.end())
    return public[0] + (tag[0] if tag else "")


def _card(card: Card) -> Card:
    """A card with its name cut at the first unknown word, since in a pasted text anything may follow the name."""
    name = " ".join(itertools.takewhile(_CARD_WORD.fullmatch, card.name.split()))
    return Card(name or card.target or paths.HIDDEN, card.target)


def _frame(frame: Frame) -> Frame:
    """Anonymises a frame of the user's own code, keeping only a word that shows it to be attention."""
    place = f"{frame.file} {frame.function}"
    if frame.package is not None or _IMPORTING.fullmatch(place):
        return frame
    word = _TELLING_WORD.search(place)
    return Frame(None, "<...>" if frame.file.startswith("<") else "PROGRAM.py", word[0].lower() if word else "")


def _failure(failure: Failure) -> Failure:
    return Failure(error_patterns.excerpt(failure.message), [_frame(frame) for frame in failure.frames])


def anonymous(snapshot: Snapshot) -> Snapshot:
    """The publishable form of a snapshot. The rules find the same faults in it, and a second pass changes nothing."""
    folders: dict[tuple[str, ...], str] = {}

    def path(whole: str) -> str:
        """Replaces a private folder with a numbered name, so that a reader can still tell two places apart."""
        private, common = paths.split_private(whole)
        if not private:
            return whole
        folder = folders.setdefault(tuple(private), f"FOLDER{len(folders) + 1}")
        return ("\\" if "\\" in whole else "/").join([folder, *common])

    python, driver, torch, toolchain = snapshot.python, snapshot.driver, snapshot.torch, snapshot.toolchain
    return replace(
        snapshot,
        python=replace(python, executable=python.executable and path(python.executable)),
        cards=[_card(card) for card in snapshot.cards],
        driver=replace(driver, error=driver.error and error_patterns.excerpt(driver.error)),
        torch=torch and replace(torch, version=_version(torch.version)),
        toolchain=toolchain
        and replace(
            toolchain,
            compiler=toolchain.compiler and path(toolchain.compiler),
            headers=toolchain.headers and path(toolchain.headers),
            cache=path(toolchain.cache),
        ),
        packages=[
            replace(
                package,
                version=package.version and _version(package.version),
                location=package.location and path(package.location),
                shadowed_by=package.shadowed_by and path(package.shadowed_by),
            )
            for package in snapshot.packages
        ],
        trials=[replace(trial, failure=trial.failure and _failure(trial.failure)) for trial in snapshot.trials],
        failures=[_failure(failure) for failure in snapshot.failures],
        shadowing=[path(library) for library in snapshot.shadowing],
    )
