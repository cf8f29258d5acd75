"""The registered operators, through which tracers and transforms see attention."""

from . import decomposition, kv_cache, registration
from .call import OperatorCall

__all__ = ["OperatorCall", "decomposition", "kv_cache", "registration"]
