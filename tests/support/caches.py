from snugattn import _dispatch
from snugattn._front import native, stock_fallback


def forget_plans(monkeypatch):
    """Makes every call a first one again, until the test ends."""
    monkeypatch.setattr(_dispatch, "families", {})
    monkeypatch.setattr(_dispatch, "shortcuts", {})
    monkeypatch.setattr(stock_fallback, "_verdicts", {})
    monkeypatch.setattr(stock_fallback, "in_use", False)
    if native.module is not None:
        native.module.forget()
