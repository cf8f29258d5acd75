"""`snugattn run` puts this folder first on PYTHONPATH, so every Python under it runs this file as it starts.

That may be a Python of any age, which has no snugattn. It is then left alone.
"""

import os
import sys


def _switch_on() -> None:
    try:
        from snugattn._launch.child import switch_on
    except ImportError:
        return
    switch_on()


def _run_the_hidden_one() -> None:
    """The environment may have a sitecustomize of its own."""
    here, this = os.path.dirname(os.path.abspath(__file__)), sys.modules.pop(__name__)
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


try:
    _run_the_hidden_one()  # first, since it may be what makes snugattn importable
finally:
    _switch_on()
