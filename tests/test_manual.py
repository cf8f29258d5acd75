"""The README's and the manual's examples, as they are printed."""

import re
import shlex
import shutil

import pytest
from typer.main import get_command

from snugattn._cli import app

from support.children import TESTS, finish, start
from support.versions import needs_triton

ROOT = TESTS.parent
PAGES = {path.name: path.read_text(encoding="utf-8") for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
UNDER_TORCHRUN = "distributed.md"  # tests/distributed runs that one


def blocks(page, *languages):
    return [
        text
        for language, text in re.findall(r"^```(\w+)\n(.*?)^```", PAGES[page], re.S | re.M)
        if language in languages
    ]


def commands(program):
    """The arguments of each line that runs it."""
    lines = [line for page in PAGES for text in blocks(page, "sh", "console") for line in text.splitlines()]
    found = [re.fullmatch(rf'(?:\$ )?(?:\w+="[^"]*" )?{program} (.*)', line) for line in lines]
    return [shlex.split(match[1], comments=True) for match in found if match]


RUN_PAGE = """
import doctest, sys
scope = {"__name__": "__main__"}
exec(compile(open("page.py", encoding="utf-8").read(), "page.py", "exec"), scope)
test = doctest.DocTestParser().get_doctest(open("page.txt", encoding="utf-8").read(), scope, "page", None, 0)
sys.exit(doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS).run(test).failed)
"""


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.fit, needs_triton] if page == "models.md" else [])
        for page in PAGES
        if blocks(page, "python") and page != UNDER_TORCHRUN
    ],
)
def test_a_pages_python(page, tmp_path, monkeypatch):
    """Its blocks share their names. Those with prompts must print what they show."""
    monkeypatch.chdir(tmp_path)
    for name, language in (("page.py", "python"), ("page.txt", "pycon")):
        (tmp_path / name).write_text("\n".join(blocks(page, language)), encoding="utf-8")
    _, errors = finish(start("-X", "utf8", "-c", RUN_PAGE, CUDA_VISIBLE_DEVICES=""))
    assert "RuntimeWarning: snugattn" not in errors


@pytest.mark.parametrize("words", commands("snugattn"), ids=" ".join)
def test_a_commands_options_exist(words):
    command = get_command(app).commands[words[0]]
    assert command.make_context(words[0], words[1:]).args == []  # it raises on what it does not know


QUICK = [
    words
    for words in commands("snugattn")
    if words[0] in ("explain", "gpus") or "--from" in words or "train.py" in words[1:2]
]


@needs_triton
@pytest.mark.parametrize("words", sorted({*map(tuple, QUICK)}), ids=" ".join)
def test_a_quick_command_runs(words, tmp_path, monkeypatch):
    """The others take minutes, and have tests of their own on smaller work."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(
        "import torch\ntorch.nn.functional.scaled_dot_product_attention(*torch.ones(3, 2, 2))"
    )
    shutil.copy(TESTS / "doctor" / "texts" / "no_operator.txt", "error.txt")
    output, errors = finish(start("-m", "snugattn", *words), code=int(words[0] == "doctor"))
    expected = {"explain": "served by triton", "gpus": "sm_", "doctor": "xformers", "run": "calls served: torch 1"}
    assert expected[words[0]] in output + errors


@pytest.mark.parametrize("words", commands("python"), ids=" ".join)
def test_a_scripts_options_exist(words):
    source = (ROOT / words[0]).read_text(encoding="utf-8")
    assert [word for word in words if word.startswith("--") and f'"{word}"' not in source] == []


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    folder = ROOT if page == "README.md" else ROOT / "docs"
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = folder / (target or page)
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", PAGES[path.name], re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
