"""No suggested command may leave an environment worse than it was."""

import itertools
import re

import pytest

from snugattn._doctor import rules
from snugattn._doctor.snapshot import Card, Failure, Library, Package, Python, Snapshot, Toolchain, Torch

from support.doctor import NO_IMAGE, commands, diagnosed, traceback

CPU_ONLY = "AssertionError: Torch not compiled with CUDA enabled"
NO_TRITON = "ModuleNotFoundError: No module named 'triton'"
PORTABLE = "\nPython executable: D:\\art\\python_embeded\\python.exe"
TORCHES = [
    None,
    Torch("2.1.2+cu121", "12.1"),
    Torch("2.6.0+cpu", cpu_only=True),
    Torch("2.7.1+cu126", "12.6"),
    Torch("2.9.1+rocm6.4", hip="6.4"),
    Torch("2.16.0+cu132", "13.2"),
]
CARDS = [[], *([Card(target, target)] for target in ("sm_61", "sm_86", "sm_120", "gfx1100"))]
MESSAGES = [
    NO_IMAGE,
    CPU_ONLY,
    NO_TRITON,
    "Failed to find C compiler",
    "undefined symbol: _ZN3c10",
    "No operator found",
]


@pytest.mark.parametrize("system", ["win32", "linux"])
def test_no_command_does_harm(system):
    names = ("torchvision", "torchaudio", "xformers", "triton-windows" if system == "win32" else "triton")
    installed = [*map(Package, names), Package("sageattention", "2.2.0", libraries=[Library("a.so", {"sm_90": 1})])]
    checked = set()
    for torch, cards in itertools.product(TORCHES, CARDS):
        snapshot = Snapshot("machine", Python("3.12.1", system), cards, torch=torch, packages=installed)
        snapshot.toolchain, snapshot.failures = Toolchain(None, None, "", True), [*map(Failure, MESSAGES)]
        for fix in (fix for finding in rules.diagnose(snapshot) for fix in finding.fixes):
            assert ("cmd.exe" in fix.what) == any(command.startswith("set ") for command in fix.commands)
            for command in (command for command in fix.commands if " install " in command):
                checked.add(command)
                assert not re.search(r"auto|sageattention|triton-windows(==3\.9|$)|mslk|--reinstall( |$)", command)
                if re.search(r'[ "]torch\b', command):
                    backend = re.search(r"--torch-backend (\w+)", command)[1]
                    assert not (system == "win32" and backend.startswith("rocm"))
                    moves = "--reinstall-package torch " in command
                    assert not moves or all(re.search(f'"{name}[=>]=', command) for name in names[:2])
                    assert not (moves and cards and backend.startswith("cu") != cards[0].target.startswith("sm_"))
    assert len(checked) >= 20


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (f"{CPU_ONLY}\ntorch 2.8.0+cpu, RTX 3060", '"torch==2.8.*" "torchvision==0.23.*" "torchaudio==2.8.*"'),
        (f"{CPU_ONLY}\ntorch 2.8.0+cpu, GTX 1070", "--torch-backend cu126"),
        (f"{CPU_ONLY}\nRTX 5090", "--torch-backend cu128"),  # the driver may be too old for CUDA 13
        (f"{CPU_ONLY}\nRTX 5090, driver 591.44{PORTABLE}", '"torch==2.14.*" "torchvision>=0.29" "torchaudio>=2.11"'),
        (f"{CPU_ONLY}\nRTX 5090, torch 2.6.0+cpu, triton-windows 3.2.0{PORTABLE}", 'install "triton-windows==3.6.*"'),
        (f"{CPU_ONLY}\nRTX 3060{PORTABLE}", ".\\python_embeded\\python.exe -m uv pip install"),
        (f"{NO_TRITON}\ntorch 2.8.0+cu128{PORTABLE}", 'python.exe -m pip install "triton-windows==3.4.*"'),
        (f"{NO_TRITON} in D:\\art\\system\\python\\lib", ".\\system\\python\\python.exe -m pip install"),
        (f"{NO_TRITON}\ntorch 2.9.1+rocm6.4", "--torch-backend rocm6.4"),
        ("cuDNN version incompatibility\ntorch 2.8.0+cu128", "--reinstall-package nvidia-cudnn-cu12"),
        (f"$ uv run app.py\n{NO_TRITON}\ntorch 2.8.0+cu128", 'uv pip install "triton==3.4.*"'),
        ("torch==2.7.1+cu126\ntorchaudio==2.8.0", '"torch==2.7.1" "torchaudio==2.7.*" --torch-backend cu126'),
        ("torch==2.8.0+cu128\nbitsandbytes==0.43.1\ntriton==3.4.0", '--upgrade bitsandbytes "torch==2.8.0"'),
        (traceback(NO_IMAGE, "deepspeed/a.py") + "deepspeed==0.15.4", '--no-binary deepspeed "deepspeed==0.15.4"'),
        (traceback(NO_IMAGE, "apex/a.py") + "apex==0.1", "--no-cache-dir ."),  # PyPI's apex is unrelated
    ],
)
def test_the_command_suits_the_machine(text, wanted):
    assert wanted in commands(diagnosed(text))


def test_sageattention_2_is_replaced_by_a_wheel_for_this_torch():
    found = diagnosed("sageattention-2.2.0+cu128torch2.9.0-cp39-abi3-win_amd64.whl\npytorch version: 2.7.1+cu128")
    assert "wheel of sageattention for torch 2.7, CUDA 12" in found["findings"][0]["fixes"][0]["what"]
    assert diagnosed("sageattention 2.2.0+cu130torch2.9.0andhigher.post4\ntorch 2.11.0+cu130")["ok"]
    assert diagnosed("sageattention 2.2.0+cu128torch270\ntorch 2.7.0+cu128")["ok"]


@pytest.mark.parametrize(
    ("machine", "place"),
    [
        ("torch 2.8.0+cu126", 0),
        ("", 1),
        ("torch 2.4.1+cu121", None),
        ("torch 2.8.0+cu126\nPython version: 3.9.18", None),
    ],
)
def test_snugattn_run_comes_first_only_where_it_is_known_to_work(machine, place):
    fixes = diagnosed(traceback(NO_IMAGE, "xformers/ops.py") + machine)["findings"][0]["fixes"]
    assert next((index for index, fix in enumerate(fixes) if "snugattn run" in fix["commands"][0]), None) == place


MODERN = "\ntorch 2.8.0+cu128\nPython version: 3.12.1"
NO_FLASH = "ModuleNotFoundError: No module named 'flash_attn'"
TOGGLED = "ImportError: it cannot be used: the package for FlashAttention{} doesn't seem to be installed."
UNUSABLE = "RuntimeError: Flash Attention {}backend 'flash' is not usable because of missing package or the version"


@pytest.mark.parametrize(
    ("text", "module"),
    [
        (NO_FLASH, "flash_attn"),
        (f"{NO_FLASH}\nGTX 1080", "flash_attn"),
        (traceback("assert FLASH_ATTN_2_AVAILABLE\nAssertionError", "/a/attention.py"), "flash_attn"),
        (TOGGLED.format(2), "flash_attn"),
        (UNUSABLE.format(""), "flash_attn"),
        ("ERROR: Failed building wheel for flash-attn\nFailed to build flash-attn", "flash_attn"),
        ("Failed to build `flash-attn==2.8.3`", "flash_attn"),
        ("ImportError: /e/site-packages/flash_attn_2_cuda.so: undefined symbol: _ZN3c104cuda9SetDeviceE", "flash_attn"),
        ("ImportError: DLL load failed while importing flash_attn_2_cuda", "flash_attn"),
        (traceback("ImportError: version `GLIBC_2.32' not found", "flash_attn/a.py"), "flash_attn"),
        ("RuntimeError: FlashAttention only supports Ampere GPUs or newer.", "flash_attn"),
        ("RuntimeError: FlashAttention only support fp16 and bf16 data type", "flash_attn"),
        (traceback(NO_IMAGE, "flash_attn/flash_attn_interface.py"), "flash_attn"),
        ("ImportError: cannot import name 'flash_attn_with_kvcache' from 'flash_attn'", "flash_attn"),
        ("ModuleNotFoundError: No module named 'flash_attn_interface'", "flash_attn_interface"),
        (TOGGLED.format(3), "flash_attn_interface"),
        (UNUSABLE.format("3 "), "flash_attn_interface"),
        ("To use it, the `sageattention` package must be installed first.", "sageattention"),
        ("ImportError: cannot import name 'sageattn_qk_int8_pv_fp8_cuda' from 'sageattention'", "sageattention"),
        (traceback("ImportError: DLL load failed while importing _fused", "sageattention/quant.py"), "sageattention"),
        (traceback(NO_IMAGE, "sageattention/core.py"), "sageattention"),
        ("RuntimeError: Sage Attention backend 'sage' is not usable because of missing package or", "sageattention"),
        ("AssertionError: SM89 kernel is not available.", "sageattention"),
        ("ValueError: Unsupported CUDA architecture: sm75", "sageattention"),
    ],
)
def test_the_drop_in_leads_where_its_library_is_missing_or_broken(text, module):
    assert commands(diagnosed(text + MODERN)).splitlines()[0] == f"snugattn run --provide {module} PROGRAM.py"
    assert commands(diagnosed(text + MODERN)).count("snugattn run") == 1


@pytest.mark.parametrize(
    "text",
    [
        f"{NO_FLASH}\ntorch 2.4.1+cu121",
        f"ImportError: cannot import name 'flash_attn_unpadded_func' from 'flash_attn.flash_attn_interface'{MODERN}",
        f"ModuleNotFoundError: No module named 'flash_attn.flash_attention'{MODERN}",
        f"ImportError: cannot import name 'per_channel_fp8' from 'sageattention.core'{MODERN}",
        f"ModuleNotFoundError: No module named 'sageattn3'{MODERN}",
        f"No module named 'flash_attn_interface', falling back to flash-attn 2{MODERN}",
    ],
)
def test_the_drop_in_is_not_offered_where_it_would_not_help(text):
    assert "snugattn run" not in commands(diagnosed(text))


def test_the_portable_build_gets_the_drop_in_from_its_own_python():
    text = f"To use it, the `flash-attn` package must be installed first.{MODERN}{PORTABLE}"
    assert ".\\python_embeded\\python.exe -m snugattn run --provide flash_attn" in commands(diagnosed(text))
