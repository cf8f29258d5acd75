"""The report of int8's error on a program's own activations, from `preflight` and from `snugattn run`."""

import re

import pytest
import torch
from typer.testing import CliRunner

import snugattn
from snugattn._cli import app

from support.children import finish
from support.int8 import Attention, Model
from support.launching import run, write
from support.sites import served

TOKENS = torch.randn(1, 6, 8)


def rows(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_preflight_gives_each_kinds_error_its_worst_layer_and_why_others_were_exact(precisions):
    model, outputs = Model(Attention(1), Attention(2), Attention(1, keys=3), Attention(4)), []
    snugattn.enable(model, "int8")
    snugattn.enable(model.blocks[3])

    def use():
        outputs.extend(model(tokens) for tokens in (TOKENS, TOKENS[:, :5]))
        model.blocks[0](TOKENS.clone().requires_grad_())

    with served() as calls:
        report = snugattn.preflight(model, run=use)
    assert rows(str(report))[1:] == [
        "layer B x H x Lq x Lk x D calls mean worst in",
        "Attention ~1x2x6x6x4 float32 2 2.0e-02 2.0e-02 blocks.1",
        "Attention ~1x1x6x6x8 float32 2 1.0e-02 1.0e-02 blocks.0",
        "Attention ~1x1x6x3x8 float32 2 exact because tiled: it is short",
        "Attention 1x1x6x6x8 float32 1 exact because it needs a gradient",
        "the worst layers: blocks.1 (2.0e-02), blocks.0 (1.0e-02)",
    ]
    assert report.ok
    assert calls.total() == 9
    assert torch.equal(outputs[0], model(TOKENS))


def test_preflight_fails_if_int8_served_nothing():
    model = Model()
    snugattn.enable(model)
    report = snugattn.preflight(model, run=lambda: model(TOKENS))
    assert not report.ok
    assert "no call that permitted int8" in str(report)
    with pytest.raises(TypeError, match="run must be a function"):
        snugattn.preflight(model, run=TOKENS)
    with pytest.raises(ValueError, match="gpu must be None"):
        snugattn.preflight(model, "RTX 3090", run=print)


PROGRAM = """
import pytest, torch
from support import int8

model = torch.compile(int8.Model(int8.Attention(1), int8.Attention(2), int8.Attention(4)))
print(int8.play(pytest.MonkeyPatch())(lambda: model(torch.randn(1, 6, 8))))
"""


def test_run_permits_int8_in_a_child_keeps_a_module_exact_and_reports_the_error(tmp_path):
    parent = f"import subprocess, sys; subprocess.run([sys.executable, {write(tmp_path / 'child.py', PROGRAM)!r}])"
    options = "--precision int8 --keep-exact blocks.2,blocks.7 --measure-error"
    output, errors = finish(run(*options.split(), "-c", parent))
    assert output == "['int8', 'int8', 'exact']\n", errors
    assert re.findall(r"--keep-exact (\S+) matched no module", errors) == ["blocks.7"]
    assert "snugattn: Attention 1x2x6x6x4 float32 1 2.0e-02 2.0e-02 blocks.1" in rows(errors)
    assert "attention calls served: tiled 3" in errors


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run --precision int4 main.py", "--precision must be 'exact' or 'int8', got 'int4'"),
        ("explain --precision int4", "--precision must be"),
        ("run --compare --measure-error main.py", "separate runs"),
    ],
)
def test_bad_usage(line, message):
    result = CliRunner().invoke(app, line.split())
    assert (result.exit_code, message in result.output) == (2, True)


def test_the_explain_command_says_why_a_call_stays_exact():
    result = CliRunner().invoke(app, ["explain", "--precision", "int8", "--gpu", "GTX 1080 Ti"])
    assert "exact, although int8 is permitted" in result.output
