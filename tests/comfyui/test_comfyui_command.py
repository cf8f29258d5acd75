"""`snugattn comfyui`: what it writes and refuses to, and how those files start in ComfyUI's Python."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from snugattn._cli import app
from snugattn._comfyui import files, startup

from support import comfyui
from support.children import finish, start

NAMES = ["__init__.py", "prestartup_script.py"]
WORKFLOW = """
import torch, comfy.models
x = torch.ones(1, 3, 8)
print(list(nodes), comfy.models.Model()(x, x, x, 2).sum().item())
"""


@pytest.fixture
def root(tmp_path):
    """The portable build's folder."""
    return comfyui.write(tmp_path / "Mön's {Comfy} 中文" / "ComfyUI").parent


@pytest.fixture
def folder(root):
    return root / "ComfyUI" / "custom_nodes" / "ComfyUI-snugattn"


def command(*words, charset="utf-8"):
    return CliRunner(charset).invoke(app, ["comfyui", *map(str, words)])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize("path", [".", "ComfyUI", "ComfyUI/custom_nodes/", "ComfyUI/custom_nodes/..", 'ComfyUI"'])
def test_each_of_comfyuis_folders_leads_to_the_same_place(root, folder, path, monkeypatch):
    monkeypatch.chdir(root)
    assert json.loads(command(path, "--json").stdout) == {"folder": str(folder), "per_model": False}
    assert sorted(contents(folder)) == NAMES


def test_a_base_directory_counts_unless_comfyui_is_in_it(root, folder):
    for base in (root, root / "data"):
        (base / "custom_nodes").mkdir(parents=True)
    found = [json.loads(command(path, "--json").stdout)["folder"] for path in (root, root / "data")]
    assert found == [str(folder), str(root / "data" / "custom_nodes" / folder.name)]


def test_a_missing_custom_nodes_is_made_and_a_narrow_console_is_no_obstacle(root, folder):
    folder.parent.rmdir()
    result = command(root, charset="ascii")
    assert (result.exit_code, sorted(contents(folder))) == (0, NAMES)
    assert "Restart ComfyUI" in result.stdout


@pytest.mark.parametrize(
    ("path", "cause"),
    [("nowhere", "does not exist"), ("ComfyUI/main.py", "is not a folder"), ("ComfyUI/comfy", "not a ComfyUI folder")],
)
def test_a_wrong_path_is_refused(root, path, cause):
    before = sorted(root.rglob("*"))
    result = command(root / path)
    assert (result.exit_code, sorted(root.rglob("*"))) == (2, before)
    assert cause in result.output


def test_running_it_again_updates_our_files_alone(root, folder, monkeypatch):
    command(root)
    current = contents(folder)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(files, "_INIT", "NODE_CLASS_MAPPINGS = {}\n")
        command(root, "--per-model")
    assert [name for name in NAMES if contents(folder)[name] == current[name]] == []
    (folder / NAMES[0]).write_bytes(contents(folder)[NAMES[0]].replace(b"\n", b"\r\n"))
    (folder / "notes.txt").write_bytes(b"mine")
    assert command(root).exit_code == 0
    assert contents(folder) == current | {"notes.txt": b"mine"}


CHANGES = {
    "appended": lambda file: file.write_bytes(file.read_bytes() + b"# mine\n"),
    "first line": lambda file: file.write_bytes(file.read_bytes().replace(b"Written", b"Adapted")),
    "foreign": lambda file: file.write_bytes(b"\xff\xfe"),
    "empty": lambda file: file.write_bytes(b""),
    "folder": lambda file: (file.unlink(), file.mkdir()),
    "link": lambda file: file.symlink_to(file.rename(file.with_name("kept"))),
    "dead link": lambda file: (file.unlink(), file.symlink_to("nowhere")),
}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("change", CHANGES)
def test_a_file_that_is_not_ours_stops_all_writing(root, folder, name, change):
    command(root)
    CHANGES[change](folder / name)
    before = contents(folder)
    result = command(root, "--per-model")
    assert (result.exit_code, contents(folder)) == (1, before)
    assert str(folder / name) in result.output


def test_a_failed_write_loses_nothing(root, folder, monkeypatch):
    command(root)
    before = contents(folder)

    def fill_the_disk(path, _):
        path.write_text("# Writ")
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    result = command(root, "--per-model")
    assert (result.exit_code, contents(folder)) == (1, before)
    assert "No space left" in result.output


@pytest.fixture
def embedded(root):
    """Runs ComfyUI in a Python that ignores PYTHONPATH, and has torch but neither snugattn nor its dependencies."""
    if os.name != "posix":
        pytest.skip("needs symbolic links")
    site = root / "python_embeded"
    (site / "snugattn").mkdir(parents=True)  # as an uninstaller may leave it
    for path in Path(torch.__file__).parent.parent.iterdir():
        if not path.name.startswith(("snugattn", *startup.DEPENDENCIES, "rich", "typer", "msgspec")):
            (site / path.name).symlink_to(path)
    main = root / "ComfyUI" / "main.py"
    boot = f"import runpy, sys; sys.path.append({str(site)!a}); runpy.run_path({str(main)!a})"
    return lambda *words: subprocess.run([sys.executable, "-IS", "-c", boot, *words], capture_output=True, text=True)


def test_an_embedded_python_borrows_snugattn_and_nothing_else(root, embedded):
    command(root)
    done = embedded(WORKFLOW + "print(importlib.util.find_spec('typer'))")
    assert done.stdout == "['SnugattnAttention'] 24.0\nNone\n", done.stderr
    assert "snugattn: serving the diffusion models" in done.stderr


def test_comfyui_starts_once_snugattn_is_gone(root, embedded, monkeypatch):
    monkeypatch.setattr(files, "package_folders", lambda: {"snugattn": str(root / "removed")})
    command(root)
    done = embedded("print(nodes)")
    assert (done.returncode, done.stdout) == (0, "{}\n")
    assert "ComfyUI keeps its own attention" in done.stderr
    assert "snugattn is not installed" in done.stderr


def test_an_old_torch_is_left_alone(root, tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").touch()
    (tmp_path / "torch" / "version.py").write_text("__version__ = '2.4.1'")
    command(root)
    code = "import comfy.models; print(comfy.models.Model()())"
    output, errors = finish(start(str(root / "ComfyUI" / "main.py"), code, PYTHONPATH=tmp_path))
    assert output == "split\n"
    assert "but torch 2.4.1 is installed" in errors


@pytest.mark.parametrize(
    ("options", "flags", "installed", "expected"),
    [
        ([], ["--use-flash-attention"], False, "ours"),
        ([], ["--use-flash-attention"], True, "ours"),
        (["--per-model"], ["--use-flash-attention"], False, "ours"),
        (["--per-model"], ["--use-flash-attention"], True, "installed"),
        ([], [], True, "installed"),
        ([], [], False, "none"),
    ],
)
def test_flash_attn_is_provided_where_comfyui_is_told_to_use_it(root, options, flags, installed, expected):
    if installed:
        (root / "ComfyUI" / "flash_attn.py").touch()
    command(root, *options)
    code = """
spec = importlib.util.find_spec("flash_attn")
print("none" if spec is None else "ours" if spec.submodule_search_locations else "installed")
"""
    assert finish(start(str(root / "ComfyUI" / "main.py"), code, *flags))[0] == f"{expected}\n"
