"""`enable` and `disable`."""

from __future__ import annotations

import sys
import warnings
from collections import Counter

from . import layers, rebinding, transformers


def _counted(found: list[layers.Layer], by_part: bool) -> str:
    kinds = Counter((layer.kind, layer.name.partition(".")[0] if by_part else "") for layer in found)
    return ", ".join(f"{count} {kind}{part and f' in {part}'}" for (kind, part), count in kinds.items())


def enable(model: object) -> list[str]:
    """Makes one model, or every model of a pipeline, use snugattn. Other models are left alone.

    It says on standard error what it converted, warns of attention that it cannot reach, and returns the names of the
    converted layers.
    """
    roots = layers.roots(model)
    for root in roots.values():
        transformers.convert(root)
        for module in list(root.modules()):
            rebinding.convert(module)
    found, by_part = layers.find(model), "" not in roots
    converted = [layer for layer in found if layer.obstacle is None]
    if converted:
        print(f"snugattn: enabled for {type(model).__name__}: {_counted(converted, by_part)}", file=sys.stderr)
    troubles = [] if found else [f"found no attention in this {type(model).__name__}"]
    for obstacle in dict.fromkeys(layer.obstacle for layer in found if layer.obstacle):
        missed = [layer for layer in found if layer.obstacle == obstacle]
        troubles.append(
            f"cannot reach {_counted(missed, by_part)}, such as {missed[0].name or 'the model'}: {obstacle}"
        )
    for trouble in troubles:
        warnings.warn(f"snugattn: {trouble}", RuntimeWarning, stacklevel=2)
    return [layer.name for layer in converted]


def disable(model: object) -> None:
    """Undoes `enable`, or `attn_implementation="snugattn"`. Adapters that were added since are kept."""
    for root in layers.roots(model).values():
        transformers.restore(root)
        for module in list(root.modules()):
            rebinding.restore(module)
