"""The oldest torch that attention runs on.

It is checked here and not in the package's metadata. A bound there would make pip replace an old card's working
torch with one that has no code for the card.
"""

OLDEST_TORCH = "2.6"


def require_torch() -> None:
    from packaging.version import Version

    try:
        import torch
    except (ImportError, OSError) as error:
        raise ImportError(
            f"snugattn needs torch {OLDEST_TORCH} or later, but importing torch failed: {error}"
        ) from error
    if Version(torch.__version__).release < Version(OLDEST_TORCH).release:
        raise ImportError(f"snugattn needs torch {OLDEST_TORCH} or later, but torch {torch.__version__} is installed")
