"""`enable` and `disable`, which switch one model to snugattn and back."""

from __future__ import annotations

import sys
import warnings

from .._core import precisions
from . import layers, rebinding, transformers_models


def enable(model: object, precision: str = precisions.EXACT) -> list[str]:
    """Makes one model, or every model of a pipeline, use snugattn. Other models are left alone.

    It says on standard error what it converted, warns of attention that it cannot reach, and returns the names of the
    converted layers.

    `precision="int8"` permits what it does in `snugattn.attention`. Each layer has the precision of the last `enable`
    that reached it, so enable a part of the model again to keep that part exact.
    """
    precisions.checked(precision)
    for root in layers.roots(model).values():
        transformers_models.convert(root, precision)
        for module in list(root.modules()):
            rebinding.convert(module, precision)
    found = layers.find(model)
    converted = [layer for layer in found if layer.obstacle is None]
    if converted:
        how = "enabled" if precision == precisions.EXACT else f"enabled, with {precision} permitted,"
        print(f"snugattn: {how} for {type(model).__name__}: {layers.counted(model, converted)}", file=sys.stderr)
    troubles = layers.troubles(model, found)
    if precision != precisions.EXACT and (own := layers.choosing_precision(found)):
        troubles.append(
            f"cannot set the precision of {layers.counted(model, own)}, such as {own[0].name or 'the model'}: "
            "it calls snugattn or a drop-in itself"
        )
    for trouble in troubles:
        warnings.warn(f"snugattn: {trouble}", RuntimeWarning, stacklevel=2)
    return [layer.name for layer in converted]


def disable(model: object) -> None:
    """Undoes `enable`, or `attn_implementation="snugattn"`. Adapters that were added since are kept."""
    for root in layers.roots(model).values():
        transformers_models.restore(root)
        for module in list(root.modules()):
            rebinding.restore(module)
