"""What we promise to keep, and what we rely on that others do not promise."""

import ast
import inspect
import operator
import re
from pathlib import Path

import pytest
from typer.main import get_command

import snugattn
from snugattn._cli import app

SOURCE = Path(snugattn.__file__).parent
GUARDS = {
    "_compat/functorch.py",
    "_compat/torch_internals.py",
    "_compat/tracing.py",
    "_integrations/internals.py",
    "_backends/hopper/kernels/gluon_compat.py",
}
DOCUMENTED = {"_replace", "_make", "_asdict", "_fields", "_field_defaults"}  # of named tuples


# Each may gain parameters at its end, and nothing else.
RELEASED = {
    "attention": "query, key, value, *, mask=None, bias=None, scale=None, dropout=0.0, softcap=None, alibi=None, "
    "sinks=None, return_lse=False, backend=None, score=None, precision='exact'",
    "attention_with_cache": "query, key_cache, value_cache, lengths, *, key=None, value=None, pages=None, "
    "q_offsets=None, mask=None, scale=None, softcap=None, alibi=None, sinks=None, return_lse=False, backend=None",
    "scaled_dot_product_attention": "query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, "
    "scale=None, enable_gqa=False",
    "flex_attention": "query, key, value, score_mod=None, block_mask=None, scale=None, enable_gqa=False, "
    "return_lse=False, kernel_options=None, *, return_aux=None",
    "explain": "query, key, value, *, gpu=None, **options",
    "merge": "outputs, lses",
    "stats": "",
    "enable": "model, precision='exact'",
    "disable": "model",
    "preflight": "model, gpu=None, *, run=None",
    "patch_torch": "precision='exact'",
    "xformers.install": "",
    "flash_attn.install": "",
    "flash_attn.install_3": "",
    "sageattention.install": "",
    "distributed.attention": "query, key, value, *, group=None, strategy=None, **options",
    "masks.Causal": "align='top_left'",
    "masks.Window": "left, right, align='top_left'",
    "masks.KeyLengths": "lengths",
    "masks.Packed": "q_offsets, k_offsets=None, *, k_lengths=None",
    "masks.BlockSparse": "layout, block_size",
    "masks.Function": "rule",
    "masks.Causal.to_dense": "self, queries, keys, *, batches=None, heads=None",
    "masks.Causal.picture": "self, queries=None, keys=None, *, batch=0, head=0",
}
RELEASED_OPTIONS = {
    "check": "--dtype --json",
    "report": "--output --timeout --json",
    "doctor": "--python --gpu --binary --from --no-trials --timeout --markdown --json",
    "explain": "--head-size --gpu --training --dtype --batch --heads --key-heads --queries --keys --value-size "
    "--causal --mask --bias --dropout --backend --precision --json",
    "bench": "--turns --chart --json --way --no-jobs --dtype --precision",
    "gpus": "--json",
    "comfyui": "--per-model --json",
    "run": "--compare --provide --without --precision --keep-exact --measure-error",
}


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_signature_is_kept(name):
    parameters = inspect.signature(operator.attrgetter(name)(snugattn)).parameters.values()
    bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    assert str(bare) == f"({RELEASED[name]})"


def test_nothing_else_is_public():
    names = {name.partition(".")[0] for name in RELEASED} | {"Decision", "Unsupported"}
    assert set(snugattn.__all__) == names
    modules = {path.stem for path in SOURCE.iterdir() if path.name[0] != "_"}
    assert modules == {"distributed", "flash_attn", "masks", "py", "sageattention", "xformers"}


def test_the_released_options_are_kept():
    found = {
        name: " ".join(flag for parameter in command.params for flag in parameter.opts if flag.startswith("--"))
        for name, command in get_command(app).commands.items()
    }
    assert found == RELEASED_OPTIONS


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


def defined(node):
    if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
        yield node.name
    elif isinstance(node, (ast.Name, ast.Attribute)) and isinstance(node.ctx, ast.Store):
        yield getattr(node, "id", None) or node.attr


def used(node):
    if isinstance(node, ast.Attribute):
        yield node.attr
    elif isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("getattr", "hasattr"):
        yield str(getattr(node.args[1], "value", ""))
    elif isinstance(node, (ast.Import, ast.ImportFrom)) and not getattr(node, "level", 0):
        paths = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
        yield from () if paths[0].startswith("snugattn") else ".".join(paths).split(".")


def test_other_libraries_private_names_are_used_only_behind_their_guards():
    files = {path.relative_to(SOURCE).as_posix(): path.read_text("utf-8") for path in SOURCE.rglob("*.py")}
    nodes = {name: list(ast.walk(ast.parse(text))) for name, text in files.items() if name not in GUARDS}
    ours = {name for found in nodes.values() for node in found for name in defined(node)} | DOCUMENTED
    foreign = {
        (file, name)
        for file, found in nodes.items()
        for node in found
        for name in used(node)
        if is_private(name) and name not in ours
    }
    assert foreign == {("_dispatch.py", "_data")}  # os.environ's, with a stand-in beside it
