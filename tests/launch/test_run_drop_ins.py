"""Which drop-ins `snugattn run` provides, what becomes of an installed copy, and the hint at the end."""

import json
import shlex
import sys

import pytest
from typer.testing import CliRunner

from snugattn._cli import app
from snugattn._launch.drop_ins import choices

from support.children import finish
from support.doctor import distribution
from support.doctor import write as write_all
from support.launching import NOTHING, posix, run, write

pytestmark = pytest.mark.usefixtures("in_tmp_path")

# Prints the names that would give a module of ours. It imports none, so it needs no torch.
OURS = """
import importlib.util
names = "xformers", "flash_attn", "flash_attn_interface", "sageattention"
specs = {name: importlib.util.find_spec(name) for name in names}
print(*(name for name, spec in specs.items() if spec and "snugattn" in spec.origin), flush=True)
"""


@pytest.mark.parametrize(
    ("typed", "libraries"),
    [
        *(([x], "flash_attn") for x in ("flash_attn", "flash-attn", "FlashAttention", "flash attn", "flash", "FA2")),
        *(([x], "flash_attn") for x in ("flash_attention_2", "Flash-Attention-2", "flash-attn,")),
        *(([x], "flash_attn_interface") for x in ("flash_attn_interface", "flash-attn-3", "flash_attention_3", "fa3")),
        *(([x], "sageattention") for x in ("SageAttention", "sage-attn", "sage attention", "sage", "sage2")),
        (["xFormers", "flash-attn", "flash_attn"], "xformers flash_attn"),
        (["flash-attn,xformers"], "flash_attn xformers"),
        (["flash-attn, flash-attn-3", "xformers flash"], "flash_attn flash_attn_interface xformers"),
    ],
)
def test_names_are_taken_as_people_type_them(typed, libraries):
    assert choices.from_options(typed, []) == dict.fromkeys(libraries.split(), choices.PROVIDED)
    assert choices.from_options([], typed) == dict.fromkeys(libraries.split(), choices.WITHHELD)


LIBRARIES = "xformers, flash_attn, flash_attn_interface or sageattention"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--provide train.py ARG", f"--provide takes {LIBRARIES}, got 'train.py'"),
        ("--without flash_attn,triton a.py", f"--without takes {LIBRARIES}, got 'triton'"),
        ("--provide flash-attn-4 a.py", "got 'flash-attn-4'"),
        ("--provide sageattn3 a.py", "got 'sageattn3'"),
        ("--provide= a.py", "got ''"),
        ("--provide flash-attn --without xformers,flash_attn a.py", "--provide and --without both name flash_attn"),
    ],
)
def test_a_bad_choice_is_a_usage_error(line, message):
    result = CliRunner().invoke(app, ["run", *line.split()])
    assert result.exit_code == 2
    assert message in result.stderr


NAMING = [
    "--use-flash-attention",
    "--flash_attn --seed 0",
    "--use_flash_attn True",
    "--use_flash_attention_2=1",
    "--flash-attn fa2",
    "--use_flash",
    "--attn_mode flash",
    "--attention=flash2",
    "--attention-backend flash_varlen",
    "--attn_implementation flash_attention_2",
    "--attn_implementation 'paged|flash_attention_2'",
    "flash_attention_2",
    "model.attn=flash",
    "--model_args pretrained=a/b,attn_implementation=flash_attention_2,dtype=auto",
    """--model_kwargs '{"dtype": "auto", "attn_implementation": "flash_attention_2"}'""",
]
NOT_NAMING = [
    "--no-flash-attn",
    "--disable_flash_attention",
    "--use_flash_attn False",
    "--flash_attn=disabled",
    "use_flash_attn=false",
    "--attn_implementation flash_attention_3",
    "--use_flash_attn_3",
    "--attn_implementation kernels-community/flash-attn2",
    "--prompt flash",
    "--prompt 'a talk on flash attention, flash_attn and more'",
    "--model gemini-flash --flash_steps 4",
    "--attention_dropout 0.1 flash",
    "flash_attn.py --output runs/flash_attn",
    "-c 'import flash_attn'",
]


@pytest.mark.parametrize("line", NAMING + NOT_NAMING)
def test_arguments_name_flash_attn(line, monkeypatch):
    monkeypatch.delenv(choices.VARIABLE, raising=False)
    assert choices.for_program(shlex.split(line)) == ({"flash_attn": choices.NAMED} if line in NAMING else {})


NAMING_SAGE = [
    "--use-sage-attention",
    "--sage_attn",
    "--attn_mode sageattn",
    "--attention sage2",
    "--attention_backend _sage_qk_int8_pv_fp8_cuda",
    "--mode sageattn_qk_int8_pv_fp16_triton",
]
NOT_NAMING_SAGE = [
    "--disable-sage",
    "--attention sage3",
    "--use_sageattn_3",
    "--attention_backend sage_hub",
    "--model sage --usage --message_attention",
]


@pytest.mark.parametrize("line", NAMING_SAGE + NOT_NAMING_SAGE)
def test_arguments_name_sageattention(line, monkeypatch):
    monkeypatch.delenv(choices.VARIABLE, raising=False)
    assert choices.for_program(line.split()) == ({"sageattention": choices.NAMED} if line in NAMING_SAGE else {})


@pytest.mark.parametrize(
    ("options", "arguments", "expected"),
    [
        ("", "", "xformers"),
        ("", "--attn_mode flash --use-sage-attention", "xformers flash_attn sageattention"),
        ("--without flash-attn", "--attn_mode flash", "xformers"),
        ("--provide=flash-attn --without xformers -I", "", "flash_attn"),
        ("--provide fa3", "--provide flash_attn_interface", "xformers flash_attn_interface"),
    ],
)
def test_the_choice_holds_in_every_process(tmp_path, options, arguments, expected):
    program = f"""
    import multiprocessing, subprocess, sys

    if __name__ == "__main__":
        exec({OURS!r})
        subprocess.run([sys.executable, "-Is", "-c", {OURS!r}], check=True)
        worker = multiprocessing.get_context("spawn").Process(target=exec, args=({OURS!r}, {{}}))
        worker.start()
        worker.join()
    """
    output, _ = finish(run(*options.split(), write(tmp_path / "main.py", program), *arguments.split()))
    assert output.splitlines() == [expected] * 3


@posix
def test_arguments_inside_a_script_count_for_that_python_and_its_children(tmp_path):
    write(tmp_path / "ours.py", OURS)
    write(tmp_path / "main.py", "import subprocess, sys; subprocess.run([sys.executable, 'ours.py'])")
    write(tmp_path / "start.sh", '"$1" main.py --use-flash-attention; "$1" main.py')
    output, _ = finish(run("start.sh", sys.executable))
    assert output.splitlines() == ["xformers flash_attn", "xformers"]


def test_a_program_may_install_what_was_not_provided():
    code = f"import snugattn.flash_attn as ours; ours.install(); ours.install_3()\n{OURS}"
    assert finish(run("-Werror", "-c", code))[0] == "xformers flash_attn flash_attn_interface\n"


# An installed flash-attn. As in releases before 2.6, its function has no `softcap` and `unpad_input` gives four values.

INTERFACE = """
import flash_attn_2_cuda

def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1),
                    alibi_slopes=None, deterministic=False, return_attn_probs=False, vendor_option=None):
    return "installed"

def _flash_attn_forward():
    return "installed"
"""
MHA = """
from flash_attn import flash_attn_func as attend
from ..ops.activations import squared_relu
from ..ops.fused_dense import whose
"""


@pytest.fixture
def install(tmp_path):
    def install(version="2.5.8", kernels=""):
        root = f"__version__ = {version!r}\nfrom flash_attn.flash_attn_interface import flash_attn_func"
        files = {
            "flash_attn/__init__.py": root,
            "flash_attn/flash_attn_interface.py": INTERFACE,
            "flash_attn/bert_padding.py": "def unpad_input(x, mask): return 1, 2, 3, 4\nonly_here = 'installed'",
            "flash_attn/modules/__init__.py": "",
            "flash_attn/modules/mha.py": MHA,
            "flash_attn/ops/__init__.py": "",
            "flash_attn/ops/activations.py": "def squared_relu(): return 'installed'",
            "flash_attn/ops/fused_dense.py": "whose = 'installed'",
            "flash_attn_2_cuda.py": kernels,
        }
        write_all(tmp_path / "site-packages", distribution("flash_attn", version, files))
        return {"PYTHONPATH": tmp_path / "site-packages"}

    return install


USES_IT = """
import importlib.metadata, importlib.util, json, pickle, sys
assert importlib.util.find_spec("flash_attn") and "torch" not in sys.modules
from flash_attn.modules import mha
import flash_attn, torch
from flash_attn.bert_padding import only_here, unpad_input
from flash_attn.flash_attn_interface import flash_attn_func

assert mha.attend is flash_attn_func is flash_attn.flash_attn_func is pickle.loads(pickle.dumps(flash_attn_func))
assert mha.whose == mha.squared_relu() == only_here == "installed"
assert importlib.util.find_spec("flash_attn.modules.absent") is None
assert not hasattr(flash_attn.bert_padding, "absent")
x = torch.randn(1, 5, 2, 8)
expected = torch.ops.aten.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3, is_causal=True).transpose(1, 2)
torch.testing.assert_close(flash_attn_func(x, x, x, 0.0, None, True), expected)
values = len(unpad_input(x, torch.ones(1, 5, dtype=torch.bool)))
print(json.dumps([flash_attn.__version__, importlib.metadata.version("flash-attn"), values]))
"""


def test_an_installed_flash_attn_gives_up_only_its_attention_calls(install):
    more = """
slopes = torch.tensor([0.5, 0.25])
by_place = flash_attn_func(x, x, x, 0.0, None, True, (-1, -1), slopes)
torch.testing.assert_close(by_place, flash_attn_func(x, x, x, causal=True, alibi_slopes=slopes))
assert not torch.allclose(by_place, expected)
compiled = torch.compile(lambda x: flash_attn_func(x, x, x, causal=True), fullgraph=True, backend="eager")
torch.testing.assert_close(compiled(x), expected)
for kept in ({"vendor_option": 1}, {"return_attn_probs": True}, {"window_size": "refused by ours"}):
    assert flash_attn_func(x, x, x, **kept) == "installed"
assert flash_attn.flash_attn_interface._flash_attn_forward() == "installed"
import pytest, support.other_devices
with pytest.MonkeyPatch.context() as monkeypatch:
    support.other_devices.play(monkeypatch)
    assert flash_attn_func(x, x, x) == "installed"
assert "softcap" not in __import__("inspect").signature(flash_attn_func).parameters
"""
    output, errors = finish(run("-c", USES_IT + more, **install()))
    assert json.loads(output) == ["2.5.8", "2.5.8", 4]
    assert errors.splitlines()[-1].startswith("snugattn: attention calls served")


@pytest.mark.parametrize("provided", [False, True], ids=["broken", "provided"])
def test_ours_takes_the_place_of_an_installed_one_and_keeps_its_other_modules(install, provided):
    kernels = "import os; os.abort()" if provided else "raise ImportError('undefined symbol: _ZN3c10')"
    output, errors = finish(run(*["--provide=flash_attn"] * provided, "-c", USES_IT, **install(kernels=kernels)))
    assert json.loads(output) == ["2.8.3", "2.8.3", 5]
    assert errors.count("which does not import: ImportError('undefined symbol: _ZN3c10')") == (not provided)


CALLS_IT = (
    "import flash_attn; print(flash_attn.flash_attn_func(1, 2, 3), hasattr(flash_attn.flash_attn_func, '__wrapped__'))"
)


@pytest.mark.parametrize(("version", "options"), [("2.0.9", []), ("2.8.3", ["--without", "flash_attn"])])
def test_an_installed_one_is_left_alone_if_it_is_withheld_or_means_something_else(install, version, options):
    assert finish(run(*options, "-c", CALLS_IT, "--flash_attn", **install(version)))[0] == "installed False\n"


def test_the_programs_own_module_of_that_name_is_left_alone(tmp_path):
    write(tmp_path / "flash_attn.py", "__version__ = '3.0'\ndef flash_attn_func(q, k, v): return 'own'")
    assert finish(run("-c", CALLS_IT, "--flash_attn"))[0] == "own False\n"


@pytest.mark.parametrize(
    ("kernels", "options", "expected"),
    [
        ("", [], "sageattention"),
        ("", ["--provide=sage"], "snugattn.sageattention"),
        ("raise ImportError('undefined symbol')", [], "snugattn.sageattention"),
    ],
    ids=["working", "provided", "broken"],
)
def test_an_installed_sageattention_is_left_alone_if_it_works(tmp_path, kernels, options, expected):
    files = {"sageattention/__init__.py": "from . import _fused", "sageattention/_fused.py": kernels}
    write_all(tmp_path / "site-packages", distribution("sageattention", "2.1.1", files))
    program = "-c", "import sageattention; print(sageattention.__name__)", "--use-sage-attention"
    output, errors = finish(run(*options, *program, PYTHONPATH=tmp_path / "site-packages"))
    assert output == f"{expected}\n"
    assert ("which does not import" in errors) == bool(kernels)


FINDERS = """
import importlib.metadata, importlib.util, sys

class Strict:
    def find_spec(self, name, path, target):
        return None

class Delegating:
    def find_spec(self, name, path, target=None):
        return next(filter(None, (x.find_spec(name, path, target) for x in sys.meta_path if x is not self)), None)

class Barring:
    def find_spec(self, name, path, target=None):
        if name == "flash_attn_interface":
            raise ModuleNotFoundError(name)

sys.meta_path[:] = [Barring(), Delegating(), *sys.meta_path, Strict()]
spec = importlib.util.find_spec("flash_attn")
print(spec and "snugattn" in spec.origin, *importlib.metadata.distributions(name="flash_attn_interface"))
"""


@pytest.mark.parametrize(("arguments", "expected"), [([], "None\n"), (["--flash_attn"], "True\n")])
def test_the_programs_own_import_finders_keep_working(arguments, expected):
    assert finish(run("-c", FINDERS, *arguments))[0] == expected


def test_beside_an_old_torch_a_broken_one_fails_as_before(install, tmp_path):
    variables = install(kernels="raise ImportError('undefined symbol')")
    write_all(tmp_path / "site-packages", {"torch/__init__.py": "", "torch/version.py": "__version__ = '2.1.0'"})
    assert "\nImportError: undefined symbol\n" in finish(run("-c", "import flash_attn", **variables), 1)[1]


def test_flash_attn_4_stays_within_reach(tmp_path):
    write_all(tmp_path / "site-packages", {"flash_attn/cute/__init__.py": "whose = 'installed'"})
    code = "import flash_attn.cute; print(flash_attn.cute.whose, flash_attn.__name__)"
    for arguments, name in [([], "flash_attn"), (["--flash_attn"], "snugattn.flash_attn")]:
        output, errors = finish(run("-c", code, *arguments, PYTHONPATH=tmp_path / "site-packages"))
        assert output == f"installed {name}\n"
        assert "looked for" not in errors


# The hint.


def tries(*names):
    return "".join(f"try:\n    import {name}\nexcept ImportError:\n    pass\n" for name in names)


@pytest.mark.parametrize(
    ("options", "code", "hinted"),
    [
        ("", "from flash_attn.bert_padding import pad_input", "flash_attn"),
        ("", tries("flash_attn") + "import os; os._exit(0)", "flash_attn"),
        ("", "import importlib.metadata; importlib.metadata.version('flash-attn')", "flash_attn"),
        ("", "from sageattention import sageattn", "sageattention"),
        ("", "import library", None),
        ("", "import library; 1 / 0", None),
        ("", "import library; raise ImportError('FlashAttention2 has been toggled on')", "flash_attn"),
        ("", "import library; library.attend()", "flash_attn"),
        ("", "import library; raise ImportError('FlashAttention3 has been toggled on')", "flash_attn_interface"),
        ("", tries("flash_attn_interface"), "flash_attn_interface"),
        ("", tries("flash_attn_interface", "flash_attn"), "flash_attn"),
        ("--provide flash_attn", tries("flash_attn_interface", "flash_attn"), None),
        ("--without flash_attn,xformers", tries("xformers") + "import flash_attn", None),
    ],
)
def test_a_search_in_vain_gets_a_hint_unless_it_is_only_a_librarys_probe(tmp_path, options, code, hinted):
    library = tries("flash_attn", "flash_attn_interface") + "def attend():\n    assert not 'FLASH_ATTN_2_AVAILABLE'"
    write(tmp_path / "site-packages" / "library.py", library)
    _, errors = run(*options.split(), "-c", code, PYTHONPATH=tmp_path / "site-packages").communicate()
    count, *hints = [line for line in errors.splitlines() if line.startswith("snugattn: ")]
    assert count.startswith(NOTHING)
    assert [line.split()[-1] for line in hints] == ([f"{hinted}`"] if hinted else [])
