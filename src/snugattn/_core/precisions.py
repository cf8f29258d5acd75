"""The precisions that a call may permit. This needs no torch, so commands and the patch can import it."""

EXACT, INT8 = PRECISIONS = ("exact", "int8")


def checked(precision: object) -> str:
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise ValueError(f"precision must be {' or '.join(map(repr, PRECISIONS))}, got {precision!r}")
    return precision
