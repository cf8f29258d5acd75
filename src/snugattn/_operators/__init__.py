"""The three registered operators, through which tracers and transforms see attention."""

from . import plain, registration
from .call import Call

__all__ = ["Call", "plain", "registration"]
