"""The README and the manual: their examples run as printed, their paths exist, and their figures have commands."""

import itertools
import json
import re
import shlex
import shutil
import statistics
import subprocess
import sys
from fnmatch import fnmatchcase
from itertools import zip_longest

import pytest
from typer.main import get_command

from snugattn._bench import workloads
from snugattn._bench.jobs import catalog
from snugattn._cli import app

from support.children import TESTS, finish, start
from support.versions import needs_triton

ROOT = TESTS.parent
PAGES = {
    path.name: path.read_text(encoding="utf-8")
    for path in (ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md")))
}
UNDER_TORCHRUN = "distributed.md"  # tests/distributed runs that one
COMPILES = "models.md"


def blocks(text, *languages):
    return [
        block for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.S | re.M) if language in languages
    ]


def shell_lines(text):
    return [line for block in blocks(text, "sh", "console", "bat") for line in block.splitlines()]


def spans(text):
    """The inline code outside the fenced blocks."""
    return re.findall(r"`([^`]+)`", re.sub(r"^```.*?^```", "", text, flags=re.S | re.M))


def commands(program, lines):
    """The arguments of each distinct line that runs `program`, directly or through `-m`."""
    found = [re.fullmatch(rf'(?:\$ |\w+="[^"]*" |\S+ -m )?{program} (.*)', line) for line in lines]
    return sorted({tuple(shlex.split(match[1], comments=True)) for match in found if match})


SHELL_LINES = [line for text in PAGES.values() for line in shell_lines(text)]
SPANS = [span for text in PAGES.values() for span in spans(text)]

RUN_PAGES = """
import doctest, json, sys
runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS)
for page, (python, prompts) in json.load(open("pages.json")).items():
    scope = {"__name__": "__main__"}
    exec(compile(python, page, "exec"), scope)
    runner.run(doctest.DocTestParser().get_doctest(prompts, scope, page, None, 0))
sys.exit(runner.failures)
"""


@pytest.mark.parametrize(
    "pages",
    [
        [page for page, text in PAGES.items() if blocks(text, "python") and page not in (UNDER_TORCHRUN, COMPILES)],
        pytest.param([COMPILES], marks=[pytest.mark.fit, needs_triton]),
    ],
    ids=" ".join,
)
def test_the_pages_python(pages, tmp_path, monkeypatch):
    """A page's blocks share their names, and those with prompts must print what they show."""
    monkeypatch.chdir(tmp_path)
    code = {page: ["\n".join(blocks(PAGES[page], language)) for language in ("python", "pycon")] for page in pages}
    (tmp_path / "pages.json").write_text(json.dumps(code))
    _, errors = finish(start("-X", "utf8", "-c", RUN_PAGES, CUDA_VISIBLE_DEVICES=""))
    assert "RuntimeWarning: snugattn" not in errors


def refusal(name, *arguments):
    """Why `snugattn` would refuse this command line, or "" if it would not."""
    try:
        context = get_command(app).commands[name].make_context(name, list(arguments))
    except Exception as error:  # its class is click's or typer's own, depending on the release
        return f"{error!r}"
    if name != "run":
        return ""
    # `run` hands every option that it does not know to Python, so only Python can say whether it exists.
    options = itertools.takewhile(
        lambda word: word.startswith("-") and word not in ("-c", "-m"), context.params["words"]
    )
    return subprocess.run([sys.executable, *options, "-c", ""], capture_output=True, text=True).stderr


# In prose a command's name may stand alone, without the arguments that it needs.
MENTIONED = [words for words in commands("snugattn", SPANS) if len(words) > 1 and words[0] != "..."]


@pytest.mark.parametrize("words", sorted({*commands("snugattn", SHELL_LINES), *MENTIONED}), ids=" ".join)
def test_a_commands_options_exist(words):
    assert refusal(*words) == ""


@pytest.mark.parametrize(
    "line", ["run --no-such train.py", "run -s --no-such -m module", "bench --no-such", "gpus 3060 --no-such"]
)
def test_an_option_that_does_not_exist_is_found(line):
    assert "--no-such" in refusal(*line.split())


QUICK = [
    words
    for words in commands("snugattn", SHELL_LINES)
    if words[0] in ("explain", "gpus") or "--from" in words or "train.py" in words[1:2]
]


@needs_triton
@pytest.mark.parametrize("words", QUICK, ids=" ".join)
def test_a_quick_command_runs(words, tmp_path, monkeypatch):
    """The other commands take minutes, and have tests of their own on smaller work."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(
        "import torch\ntorch.nn.functional.scaled_dot_product_attention(*torch.ones(3, 2, 2))"
    )
    shutil.copy(TESTS / "doctor" / "texts" / "no_operator.txt", "error.txt")
    output, errors = finish(start("-m", "snugattn", *words), code=int(words[0] == "doctor"))
    expected = {"explain": "served by triton", "gpus": "sm_", "doctor": "xformers", "run": "calls served: torch 1"}
    assert expected[words[0]] in output + errors


@pytest.mark.parametrize("words", commands("python", SHELL_LINES), ids=" ".join)
def test_a_scripts_options_exist(words):
    source = (ROOT / words[0]).read_text(encoding="utf-8")
    assert [word for word in words if word.startswith("--") and f'"{word}"' not in source] == []


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    folder = ROOT if (ROOT / page).exists() else ROOT / "docs"
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = folder / (target or page)
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", PAGES[path.name], re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


FOLDERS = (".ci", "docs", "examples", "src", "tests", "tools")
PATHS = [
    f"/{path.relative_to(ROOT).as_posix()}" for name in FOLDERS for path in (ROOT / name, *(ROOT / name).rglob("*"))
]
USERS_OWN = {"long.py", "PROGRAM.py", "FOLDER1/venv/bin/python"}


@pytest.mark.parametrize("page", PAGES)
def test_paths_exist(page):
    """A path in inline code may leave out its first folders. In a command, it is one that starts with our folders."""
    text = PAGES[page]
    named = {span for span in spans(text) if re.fullmatch(r"\.?\w+/[\w./-]*|\w+\.py", span)} - USERS_OWN
    named |= {
        word
        for line in shell_lines(text) + spans(text)
        for word in line.split()
        if word.startswith(tuple(f"{name}/" for name in FOLDERS))
    }
    assert [name for name in sorted(named) if not any(path.endswith(f"/{name.rstrip('/')}") for path in PATHS)] == []


def table_rows(text):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("| ")]


WORKLOADS = {workload.name: workload for workload in (*workloads.ON_GPU, *workloads.MORE)}
ON_CPU = {workload.name: workload for workload in workloads.ON_CPU}


def test_each_benchmark_figure_follows_a_command_that_measures_it():
    seen = set()
    for text in re.split(r"^(?=```sh)", PAGES["performance.md"], flags=re.M):
        selected = {}
        for _, *arguments in commands("snugattn", shell_lines(text)):
            patterns = get_command(app).commands["bench"].make_context("bench", arguments).params["rows"]
            names = patterns or [workload.name for workload in (*workloads.ON_GPU, *workloads.ON_CPU)]
            known = ON_CPU | WORKLOADS | ({} if "--no-jobs" in arguments else catalog.BY_NAME)
            selected = {name: w for name, w in known.items() if any(fnmatchcase(name, x) for x in names)}
        for name, *cells in table_rows(text):
            if name not in ("Row", "Job", "Geometric mean", "Median"):
                assert name in selected
                seen.add(name)
                if cells[1:] and cells[1] in ("fp16", "bf16", "fp32"):
                    assert cells[:2] == [
                        selected[name].shape,
                        selected[name].dtype.replace("bfloat", "bf").replace("float", "fp"),
                    ]
    assert seen == ON_CPU.keys() | WORKLOADS.keys() | catalog.BY_NAME.keys()


def test_the_readmes_figures_are_those_of_the_pages():
    rows = [row for row in table_rows(PAGES["performance.md"]) if len(row) >= 8 and row[0] in WORKLOADS]
    dense, by_name = [row for row in rows if WORKLOADS[row[0]].in_means], {row[0]: row for row in rows}

    def means(pairs):
        modes = zip_longest(*pairs)
        return [f"{statistics.geometric_mean(float(ratio) for ratio in ratios if ratio):.2f}" for ratios in modes]

    of_all, of_pytorch = means((row[4], row[6]) for row in dense), means(row[8].split(" / ") for row in dense)
    stated = re.findall(r"\*\*([\d.]+) forward and ([\d.]+) training\*\*", PAGES["performance.md"])
    assert [*map(list, stated)] == [of_all, of_pytorch]
    headlines = [of_pytorch[1], of_all[1], by_name["jvp"][4], by_name["second"][6]]
    assert re.findall(r"\*\*([\d.]+) times\*\*", PAGES["README.md"]) == headlines

    whole_jobs = PAGES["performance.md"].partition("## Method for single calls")[0]
    jobs = [[row[4], row[8]] for row in table_rows(whole_jobs) if len(row) == 9][1:]
    assert [row[1:] for row in table_rows(PAGES["README.md"]) if len(row) == 3][1:] == jobs
    for *ratios, mean in zip(*jobs, strict=True):
        assert len(ratios) == len(catalog.MAIN)
        assert statistics.geometric_mean(map(float, ratios)) == pytest.approx(float(mean), abs=0.01)


@pytest.mark.parametrize(
    ("page", "words"),
    [
        ("api.md", ["GQA", "MQA"]),
        ("masks.md", ["varlen", "cu_seqlens", "FlashAttention", "sliding window"]),
        ("backends.md", ["FlashAttention", "online softmax", "split-KV"]),
        ("transforms.md", ["JVP"]),
        ("accuracy.md", ["TF32"]),
    ],
)
def test_a_search_for_the_fields_words_finds_the_page(page, words):
    assert [word for word in words if word not in PAGES[page]] == []
