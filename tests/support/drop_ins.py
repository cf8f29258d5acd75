"""Installs a drop-in under its library's name, for one test."""

import importlib
import pkgutil
import sys
import warnings


def installed_for_a_test(monkeypatch, libraries, *installs):
    """The body of a fixture. `libraries` are the top-level modules that the `installs` provide."""
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # another test may have imported diffusers
        for install in installs:
            install()
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in libraries]:
        del sys.modules[name]


def assert_same_by_either_name(package):
    """Checks that each of a drop-in's modules is one object under both names. Returns our names for them."""
    names = [found.name for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")]
    for name in names:
        assert importlib.import_module(name.removeprefix("snugattn.")) is sys.modules[name]
        assert sys.modules[name].__spec__.name == name
    return names
