"""The libraries that `snugattn run` can provide. Another one needs only an entry in `DROP_INS`."""

import re
from collections.abc import Callable
from types import ModuleType
from typing import Literal, NamedTuple

from ...flash_attn import _install as flash_attn
from ...sageattention import _install as sageattention
from ...xformers import _install as xformers
from . import flash_attn_calls


class DropIn(NamedTuple):
    """One library. The patterns match text as `plain` spells it."""

    package: str  # ours
    offer: Callable[[Callable[[], bool]], None]  # makes it answer to the library's name while a condition holds
    name: str  # the pattern of the library's name, which is unmistakable anywhere
    nickname: str  # the pattern of shorter names, which count only where attention is the subject
    # Without `--provide`, "if needed" means in place of a broken copy, or of an absent one that the arguments name.
    provided: Literal["always", "if needed", "on request"]
    take_calls: Callable[[ModuleType], None] | None = None  # gives snugattn the attention calls of a copy that works
    fallback: str | None = None  # what to suggest instead, to a program that looks for both


DROP_INS = {
    "xformers": DropIn("snugattn.xformers", xformers.offer, r"x_?formers?", r"xf", "always"),
    "flash_attn": DropIn(
        "snugattn.flash_attn",
        flash_attn.offer,
        r"flash_?att(?:entio)?n(?!_?(?:[34]|interface))(?:_?v?2)?(?:_varlen)?",
        r"flash(?:_?v?2)?(?:_varlen)?|fa_?2",
        "if needed",
        take_calls=flash_attn_calls.take,
    ),
    # Wan prefers this one wherever it imports, and misreads its result.
    "flash_attn_interface": DropIn(
        "snugattn.flash_attn._v3.flash_attn_interface",
        flash_attn.offer_3,
        r"flash_?att(?:entio)?n_?(?:v?3|interface)",
        r"(?:flash|fa)_?v?3",
        "on request",
        fallback="flash_attn",
    ),
    # Version 3 is another package, sageattn3.
    "sageattention": DropIn(
        "snugattn.sageattention",
        sageattention.offer,
        r"sage_?att(?:entio)?n(?!_?v?3)(?:_?v?[12])?(?:_varlen|_qk_int8\w*)?",
        r"sage(?:_?v?[12])?(?:_varlen)?|_?sage_qk_int8\w*",
        "if needed",
    ),
}


def plain(text: str) -> str:
    """The text in lower case, with underscores for its dashes, dots and spaces."""
    return re.sub(r"[-. ]", "_", text.lower())
