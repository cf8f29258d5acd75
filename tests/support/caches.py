from snugattn import _dispatch
from snugattn._front import native


def forget_plans(monkeypatch):
    """Makes every call a first one again, until the test ends."""
    monkeypatch.setattr(_dispatch, "families", {})
    monkeypatch.setattr(_dispatch, "shortcuts", {})
    if native.module is not None:
        native.module.forget()
