"""`snugattn run` and a program that chooses its attention as ComfyUI does."""

import sys

import pytest

from support.children import finish
from support.doctor import write
from support.launching import run

# It needs only a torch that says that it is new enough, and a patch that does not fail.
TORCH = {"torch/__init__.py": "__version__ = '2.9.0'", "torch/version.py": "__version__ = '2.9.0'"}
PATCH = "import sys, types; sys.modules['snugattn._integrations.patch'] = types.SimpleNamespace(patch_torch={})\n"

SETTINGS = """
import sys
from types import SimpleNamespace
import torch

card = sys.argv[1]
args = SimpleNamespace(use_split_cross_attention="split" in sys.argv, use_quad_cross_attention=False)
try:
    import xformers
    XFORMERS_IS_AVAILABLE = xformers._has_cpp_library
except ImportError:
    XFORMERS_IS_AVAILABLE = False
ENABLE_PYTORCH_ATTENTION = card == "nvidia" and not args.use_split_cross_attention

def get_torch_device(): return SimpleNamespace(type="cuda" if card in ("nvidia", "amd") else card)
def xformers_enabled(): return XFORMERS_IS_AVAILABLE and card in ("nvidia", "amd")
def xformers_enabled_vae(): return xformers_enabled()
def pytorch_attention_enabled_vae(): return ENABLE_PYTORCH_ATTENTION and card != "amd"
"""
WRAPPERS = """
from comfy import model_management as m

attention_xformers, attention_pytorch = "xformers", "pytorch"
REGISTERED_ATTENTION_FUNCTIONS = {"xformers": attention_xformers} if m.xformers_enabled() else {}
chosen = "xformers" if m.xformers_enabled() else "pytorch" if m.ENABLE_PYTORCH_ATTENTION else "own"
for_vae = "xformers" if m.xformers_enabled_vae() else "pytorch" if m.pytorch_attention_enabled_vae() else "own"
"""
MAIN = """
from comfy.ldm.modules import attention as a
import xformers  # as a custom node would
print(a.chosen, a.for_vae, a.attention_xformers, a.REGISTERED_ATTENTION_FUNCTIONS["xformers"], xformers.__name__)
"""
REAL_XFORMERS = {"xformers/__init__.py": "_has_cpp_library = True"}


@pytest.fixture
def comfyui(tmp_path, in_tmp_path):
    def start(*words, more=(), patch="list"):
        files = {"comfy/model_management.py": SETTINGS, "comfy/ldm/modules/attention.py": WRAPPERS}
        first = f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n{PATCH.format(patch)}"
        write(tmp_path, {**files, **TORCH, **dict(more), "main.py": first + MAIN})
        return finish(run(*words))

    return start


@pytest.mark.parametrize(
    ("arguments", "installed", "chosen"),
    [
        ("nvidia", {}, "pytorch pytorch"),
        ("nvidia", REAL_XFORMERS, "pytorch pytorch"),
        ("amd", {}, "pytorch xformers"),
        ("cpu", {}, "pytorch pytorch"),
        ("mps", {}, "own own"),
        ("nvidia split", {}, "own own"),
        ("nvidia split", REAL_XFORMERS, "pytorch pytorch"),
    ],
)
def test_comfyui_never_takes_its_xformers_wrapper_for_a_model(comfyui, arguments, installed, chosen):
    output, errors = comfyui("main.py", *arguments.split(), more=installed)
    assert output == f"{chosen} pytorch pytorch snugattn.xformers\n"
    assert ("told to use its split" in errors) == (arguments.endswith("split") and not installed)


@pytest.mark.parametrize(("has_kernels", "chosen"), [(True, "pytorch xformers"), (False, "own own")])
def test_a_radeon_without_our_kernels_keeps_comfyuis_choice(comfyui, has_kernels, chosen):
    rule = f"types.SimpleNamespace(applies=lambda _: {not has_kernels})"
    rocm = "__version__ = '2.9.0'\nhip = '7.0'\nimport sys, types\n"
    rocm += f"sys.modules['snugattn._front.stock_fallback'] = {rule}"
    files = {"torch/__init__.py": "from .version import __version__", "torch/version.py": rocm}
    assert comfyui("main.py", "amd", more=files)[0].startswith(chosen)


def test_it_holds_in_an_isolated_child_and_beside_a_real_xformers(comfyui):
    launcher = f"import subprocess; subprocess.run([{sys.executable!r}, '-Is', 'main.py', 'nvidia'])"
    output, _ = comfyui("--without", "xformers", "-c", launcher, more=REAL_XFORMERS)
    assert output == "pytorch pytorch pytorch pytorch xformers\n"


def test_comfyui_keeps_its_choice_where_pytorchs_function_is_not_served(comfyui):
    output, _ = comfyui("--without", "xformers", "main.py", "nvidia", more=REAL_XFORMERS, patch="None")
    assert output == "xformers xformers xformers xformers xformers\n"
