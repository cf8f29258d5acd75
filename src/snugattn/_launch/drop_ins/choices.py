"""Reads from `--provide`, `--without` and a program's arguments which drop-ins are wanted.

The choices travel in an environment variable, so they hold in every Python under the run.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence

from .catalog import DROP_INS, DropIn, plain

VARIABLE = "_SNUGATTN_DROP_INS"
PROVIDED, WITHHELD, NAMED = "provided", "withheld", "named"

_NEGATION = re.compile(r"(?:^|_)(?:no|not|dont|disable|without|skip)_")
_OFF = ("0", "false", "no", "off", "none", "null", "disable", "disabled", "eager", "sdpa")
_ABOUT_ATTENTION = re.compile(r"attn|attention|backend")


class BadChoice(ValueError):
    """`--provide` or `--without` has an unknown name, or the two contradict each other."""


def _library(option: str, typed: str) -> str:
    for library, drop_in in DROP_INS.items():
        if re.fullmatch(f"{drop_in.name}|{drop_in.nickname}", plain(typed)):
            return library
    *others, last = DROP_INS
    raise BadChoice(f"{option} takes {', '.join(others)} or {last}, got {typed!r}")


def _libraries(option: str, values: Sequence[str]) -> list[str]:
    """The libraries in an option's values. Each is a list with commas or spaces, or one name such as "flash attn"."""
    found = []
    for value in values:
        for item in [item.strip() for item in value.split(",") if item.strip()] or [value]:
            try:
                found.append(_library(option, item))
            except BadChoice:
                found += [_library(option, word) for word in item.split() or [item]]
    return found


def from_options(provide: Sequence[str], without: Sequence[str]) -> dict[str, str]:
    provided, withheld = _libraries("--provide", provide), _libraries("--without", without)
    if both := [library for library in provided if library in withheld]:
        raise BadChoice(f"--provide and --without both name {both[0]}")
    return dict.fromkeys(provided, PROVIDED) | dict.fromkeys(withheld, WITHHELD)


def _words(arguments: Sequence[str]) -> Iterator[str]:
    """The options, which start with a dash, and their values. Keys in `a=b,c=d` and in JSON count as options.

    Prose and code are left whole, so that they match nothing.
    """
    for argument in arguments:
        text = re.sub(r"""[\s"'{}]""", "", argument).replace(":", "=") if argument.startswith("{") else argument
        if re.search(r"\s", text):
            yield "?"
            continue
        for item in text.split(","):
            *keys, value = item.split("=")
            yield from (f"-{key}" for key in keys)
            yield value.rpartition("|")[2]  # transformers' "paged|flash_attention_2"


def _is_named(drop_in: DropIn, arguments: Sequence[str]) -> bool:
    words = list(_words(arguments))
    for before, word, after in zip(["", *words], words, [*words[1:], ""], strict=False):
        if word.startswith("-"):  # --use-flash-attention, but not --no-flash-attn or --flash_attn false
            asks = re.search(f"_(?:use)?(?:{drop_in.name})|_(?:{drop_in.nickname})$", plain(word))
            if asks and not _NEGATION.search(plain(word)) and after.lower() not in _OFF:
                return True
        elif re.fullmatch(drop_in.name, plain(word)) or (
            before.startswith("-")
            and _ABOUT_ATTENTION.search(before.lower())
            and re.fullmatch(drop_in.nickname, plain(word))
        ):
            return True
    return False


def for_program(arguments: Sequence[str]) -> dict[str, str]:
    """The choices that this process has inherited, and the libraries that a program's arguments name besides."""
    named = [x for x, drop_in in DROP_INS.items() if drop_in.provided == "if needed" and _is_named(drop_in, arguments)]
    return dict.fromkeys(named, NAMED) | dict(re.findall(r"(\w+)=(\w+)", os.environ.get(VARIABLE, "")))


def encoded(choices: Mapping[str, str]) -> str:
    return ",".join(f"{library}={choice}" for library, choice in choices.items())
