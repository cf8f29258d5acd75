from .common import BwOp, FwOp

__all__ = ["BwOp", "FwOp"]
