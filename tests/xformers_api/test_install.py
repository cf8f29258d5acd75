import importlib
import importlib.metadata
import io
import sys

import pytest

import snugattn
from snugattn._doctor import pasted
from snugattn._dropin.finder import Finder

from support.children import finish, run_code, start
from support.drop_ins import assert_same_by_either_name


@pytest.fixture
def broken(tmp_path):
    """A folder in which an xformers is installed that cannot be imported."""
    for name, text in (
        ("xformers/__init__.py", ""),
        ("xformers/ops.py", "raise OSError('no kernel image')"),
        ("xformers-0.0.16.dist-info/METADATA", "Name: xformers\nVersion: 0.0.16\n"),
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def test_nothing_is_replaced_until_it_is_asked_for(broken):
    code = f"""
    import importlib.metadata, importlib.util, sys, warnings, snugattn.xformers

    assert importlib.util.find_spec("xformers").origin.startswith({str(broken)!r})
    assert importlib.metadata.version("xformers") == "0.0.16"
    warnings.simplefilter("error")
    snugattn.xformers.install()
    snugattn.xformers.install()
    assert "torch" not in sys.modules
    assert importlib.metadata.version("xformers") == "0.0.36"
    assert [found.version for found in importlib.metadata.distributions(path=[{str(broken)!r}])] == ["0.0.16"]
    import xformers.ops
    assert xformers.ops is snugattn.xformers.ops
    """
    before = {file: file.read_bytes() for file in broken.rglob("*.*") if file.is_file()}
    run_code(code, PYTHONPATH=broken, PYTHONDONTWRITEBYTECODE=1)
    assert {file: file.read_bytes() for file in broken.rglob("*.*") if file.is_file()} == before


def test_coming_late_is_a_warning(broken):
    code = """
    import warnings, xformers, snugattn

    with warnings.catch_warnings(record=True) as caught:
        snugattn.xformers.install()
    import xformers
    print(xformers.__name__, *[one.message for one in caught])
    """
    assert run_code(code, PYTHONPATH=broken).startswith(
        "snugattn.xformers snugattn: xformers.install() came after the import of xformers,"
    )


@pytest.mark.usefixtures("installed")
def test_every_module_is_the_same_by_either_name():
    assert "snugattn.xformers.ops.fmha.attn_bias" in assert_same_by_either_name(snugattn.xformers)
    assert [found.version for found in importlib.metadata.distributions(name="xformers")][:1] == ["0.0.36"]


def test_the_finder_serves_any_name(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    with pytest.warns(RuntimeWarning, match=r"other_ops\.install\(\) came after the import of pytest,"):
        Finder("other_ops", "snugattn.xformers.ops", "1.2", clients=["pytest", "not_imported"]).install()
    try:
        assert importlib.import_module("other_ops.fmha") is snugattn.xformers.ops.fmha
    finally:
        for name in ("other_ops", "other_ops.fmha"):
            sys.modules.pop(name, None)
    assert importlib.metadata.version("other_ops") == importlib.metadata.version("Other-Ops") == "1.2"


def test_info_lists_the_operators_as_the_doctor_expects():
    output, _ = finish(start("-m", "snugattn", "run", "-m", "xformers.info"))
    title, *lines = output.splitlines()
    facts = {name: fact.strip() for name, _, fact in (line.partition(":") for line in lines)}
    assert title == "xFormers 0.0.36"
    assert facts["memory_efficient_attention.snugattnF"] == facts["memory_efficient_attention.snugattnB"] == "available"
    assert facts["build.info"].startswith("snugattn")
    assert not pasted.read(io.BytesIO(output.encode())).package("xformers").no_attention
