"""The features that a call uses, by name. Whoever serves a call declares the features that it has, and refuses others.

Every field of `Options`, `Inputs` or `Problem` that is set is a feature under its own name, unless this module says
otherwise. So a new option is refused everywhere until an implementation declares it.
"""

from __future__ import annotations

from .problem import Inputs, Options, Problem

CAUSAL = "causal mask"  # the band has a right bound
WINDOW = "window"  # the band has a left bound
BOOL_MASK = "bool mask"
BLOCK_SPARSE = "block-sparse layout"
KEY_LENGTHS = "key lengths"
PACKED = "packed sequences"
KV_CACHE = "KV cache"
PRECISION = "precision"  # less than exact
MASK_FUNCTION = "mask function"
SCORE_FUNCTION = "score function"
FUNCTIONS = frozenset((MASK_FUNCTION, SCORE_FUNCTION))
MASKS = frozenset((CAUSAL, WINDOW, BOOL_MASK, BLOCK_SPARSE, KEY_LENGTHS, PACKED))

_NAMES = {"lengths": KEY_LENGTHS, "packing": PACKED, "packed": PACKED, "cache": KV_CACHE}
_NAMES |= {"rule": MASK_FUNCTION, "score": SCORE_FUNCTION}
_NOT_FEATURES = frozenset(
    (
        *("query", "key", "value", "scale", "options", "needs"),  # every call has them
        *("band", "blocks", "masks"),  # these come to the masks above
        *("seed", "seed_axes", "bias_tangent"),  # details of dropout and of tangents
        *("captured", "learnt", "integers", "floats", "huge_captures"),  # details of the functions
        *("allow_tf32", "shares_card"),  # permissions and hints, which may be ignored
    )
)


def _of_options(options: Options) -> list[str]:
    defaults = options._field_defaults
    names = [
        _NAMES.get(name, name)
        for name, value in zip(options._fields, options)  # noqa: B905 - torch 2.6 cannot compile `strict`
        if name not in _NOT_FEATURES and (name not in defaults or value != defaults[name])
    ]
    names += [CAUSAL] * options.band.has_right + [WINDOW] * options.band.has_left
    return names + [BOOL_MASK if block == 1 else BLOCK_SPARSE for block in options.blocks]


def of_call(inputs: Inputs, options: Options) -> frozenset[str]:
    fields = zip(inputs._fields, inputs)  # noqa: B905
    given = [_NAMES.get(name, name) for name, value in fields if name not in _NOT_FEATURES and value is not None]
    return frozenset(given + _of_options(options))


def of_problem(problem: Problem) -> frozenset[str]:
    """The features of its call, and also "tangents" and "deterministic" where they apply."""
    fields = zip(problem._fields, problem, strict=True)
    given = [_NAMES.get(name, name) for name, value in fields if name not in _NOT_FEATURES and value]
    return frozenset(given + _of_options(problem.options))
