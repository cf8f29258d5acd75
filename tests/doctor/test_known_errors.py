"""Each known kind of error gets its cause. The messages are the libraries' own; all else is made up."""

import io

import pytest

from snugattn._doctor import error_patterns, pasted, privacy, rules
from snugattn._doctor.rules import errors

from support.doctor import NO_IMAGE, diagnosed, faults, notes, traceback

WINDOWS = "C:\\art\\python_embeded\\Lib\\site-packages"
FLASH = "ImportError: /e/site-packages/flash_attn_2_cuda.so: undefined symbol: _ZN3c105ErrorC2ENS_14SourceLocationE"
WARNING = "NVIDIA GeForce RTX 5060 with CUDA capability sm_120 is not compatible with the current PyTorch installation."
HIP = "RuntimeError: HIP error: invalid device function"


def dll(number, name):
    return f'OSError: [WinError {number}] Modul fehlt. Error loading\n"{WINDOWS}\\torch\\lib\\{name}" or one of its'


# A text, the finding's code and package, and words that its cause or its fixes must have.
CASES = [
    ("a.c:9: error: include file 'Python.h' not found\n" + WINDOWS, "no-compiler", "triton-windows", "xcopy"),
    ("CalledProcessError: Command '['gcc', '/tmp/x/main.c', '-lcuda']' returned", "no-compiler", "triton", "likeliest"),
    ("/usr/bin/ld: cannot find -lcuda\nCalledProcessError: ['-lcuda']", "no-compiler", "triton", "TRITON_LIBCUDA_PATH"),
    ("RuntimeError: Compiler: cl is not found.", "no-compiler", "torch", "build tools"),
    ("ImportError: DLL load failed while importing cuda_utils", "triton-dll", "triton-windows", ".triton"),
    (
        traceback("assert FLASH_ATTN_2_AVAILABLE\nAssertionError", "/a/attention.py"),
        "missing",
        "flash-attn",
        "isolation",
    ),
    ("ImportError: the package flash_attn seems to be not installed. T4", "missing", "flash-attn", "sdpa"),
    ("I get AssertionError: Flash Attention is not available", "missing", "flash-attn", "sdpa"),
    ("To use it, the `sageattention` package must be installed first.", "missing", "sageattention", "SageAttention 1"),
    ("the `sageattention` package must be installed first\nsageattention 2.1.1", "missing", "triton", "X.Y"),
    (f"Can't import SageAttention: No module named 'triton' {WINDOWS}", "missing", "triton-windows", "separate"),
    ("TritonMissing: Cannot find a working triton installation. torch 2.9.1", "missing", "triton", "triton==3.5.*"),
    ("ModuleNotFoundError: No module named 'torch'", "torch-missing", "torch", "another Python"),
    (traceback("ModuleNotFoundError: No module named 'torch'", "pip/hooks.py"), "build-isolation", None, "isolation"),
    ("No module named 'triton.language'; 'triton' is not a package", "shadowed", "triton", "Rename"),
    (f"{HIP}\nAMD Radeon RX 6650 XT", "no-code", "torch", "HSA_OVERRIDE_GFX_VERSION=10.3.0"),
    (f"{HIP}\nAMD arch: gfx1201\npytorch version: 2.5.1+rocm6.2", "no-code", "torch", "--torch-backend rocm7.2"),
    ("rocBLAS error: Cannot read a.dat for GPU arch : gfx1103", "no-code", "torch", "HSA_OVERRIDE_GFX_VERSION=11.0.0"),
    (traceback(HIP, "vllm/ops.py"), "no-code", "vllm", "AMD targets"),
    ("Radeon RX 7800 XT\nRuntimeError: Found no NVIDIA driver on your system.", "torch-without-gpu", "torch", "rocm"),
    ("RuntimeError: cuDNN version incompatibility: PyTorch was", "other-cudnn", "torch", "env -u LD_LIBRARY_PATH"),
    (f"Could not load symbol cudnnGetLibConfig. {WINDOWS}", "other-cudnn", "torch", "where.exe"),
    ("Unable to load any of {libcudnn_ops.so.9.1.0, libcudnn_ops.so.9}", "other-cudnn", None, "library path"),
    (traceback("ImportError: libcudnn.so.9: cannot open shared object", "torch/a.py"), "other-cudnn", "torch", "again"),
    ("RuntimeError:\n  CUDA Setup failed despite GPU being available.", "other-cuda", "bitsandbytes", "--no-deps"),
    (traceback("ImportError: No module named 'triton.ops'", "bitsandbytes/a.py"), "too-old", "bitsandbytes", "0.45.1"),
    (
        traceback("ImportError: cannot import name 'triton_key' from 'triton.compiler'", "torch/_inductor/a.py"),
        *("triton-mismatch", "triton", "goes with"),
    ),
    (
        "No module named 'triton.common'\n"
        + traceback("ImportError: No module named 'triton.common'", "deepspeed/a.py"),
        *("other-release", "deepspeed", "Triton"),
    ),
    ("ImportError: cannot import name 'sageattn_x' from 'sageattention'", "too-old", "sageattention", "release 2"),
    ("ImportError: No module named 'flash_attn.flash_attention'", "other-release", "flash-attn", "asks for"),
    ("Requires Flash-Attention version >=2.7.1,<=2.8.2 but got 2.8.3.", "other-release", "flash-attn", "range"),
    ("AttributeError: module 'torch.library' has no attribute 'custom_op'", "too-old", "torch", "torch 2.4"),
    (dll(1114, "c10.dll"), "torch-dll", "torch", "PyQt"),
    (dll(126, "fbgemm.dll"), "torch-dll", "torch", "libomp140"),
    (dll(127, "cudnn_cnn64_9.dll"), "torch-dll", "torch", "PATH"),
    (dll(1455, "cufft64_11.dll"), "torch-dll", "torch", "paging file"),
    ("libtorch_cpu.so: undefined symbol: iJIT_NotifyEvent", "torch-libraries", "torch", "mkl<2024.1"),
    (
        "ImportError: /e/site-packages/torch/lib/../../nvidia/a/libcusparse.so.12:\nundefined symbol: __nvJitLinkAdd",
        *("torch-libraries", "torch", "LD_LIBRARY_PATH"),
    ),
    (
        traceback("OSError: [WinError 127] Fehler", "torchaudio/a.py", "torch/_ops.py", "/lib/ctypes/__init__.py"),
        *("other-torch", "torchaudio", "built with this torch"),
    ),
    ("torch==2.8.0\ntorchvision==0.21.0", "other-torch", "torchvision", "tied to"),
    (f"{FLASH}Ss", "other-abi", "flash-attn", "cxx11abiTRUE"),
    (f"{FLASH}NSt7__cxx1112basic_string\ntorch 2.6.0+cu124", "other-abi", "flash-attn", "cxx11abiFALSE"),
    (f"{FLASH}NSt7__cxx1112basic_string\ntorch 2.9.0+cu128", "other-torch", "flash-attn", "torch 2.9"),
    (
        "ImportError: DLL load failed while importing flash_attn_2_cuda\ntorch==2.8.0+cpu",
        "torch-without-gpu",
        "torch",
        "",
    ),
    (traceback("ImportError: version `GLIBC_2.32' not found", "flash_attn/a.py"), "old-system", "flash-attn", "FORCE"),
    ("A module that was compiled using NumPy 1.x cannot be run in", "other-numpy", "numpy", "numpy<2"),
    ("ERROR: a.whl is not a supported wheel on this platform.", "other-python", None, "cp312"),
    ("ERROR: No matching distribution found for torchaudio", "not-published", "torchaudio", "64-bit"),
    (f"{WINDOWS}\nERROR: No matching distribution found for triton", "not-published", "triton", "triton-windows=="),
    ("RuntimeError: PassManager::run failed, on a T4", "no-code", "triton", "3.3"),
    ("was built for: PyTorch 2.8.0+cu128 with CUDA 1208 (you have 2.8.0+cpu)", "torch-without-gpu", "torch", "cu128"),
    (
        "xFormers can't load C++/CUDA extensions. It was built for: PyTorch 2.6.0 with CUDA 1204 (you have 2.8.0)",
        *("other-torch", "xformers", "tied to"),
    ),
    (WARNING, "no-code", "torch", "cu128"),
    (WARNING[:58], "no-code", "torch", "cu128"),
    (f"{WARNING}\n{traceback(NO_IMAGE, 'xformers/ops.py')}", "no-code", "torch", "cu128"),
    ("Found GPU0 Quadro P620 which is of compute capability (CC) 6.1.", "no-code", "torch", "cu126"),
    ("Found GPU0 GeForce GT 710 which is of cuda capability 3.5.", "no-code", "torch", "No current build"),
    ("CUDA error (/w/third_party/flash-attention/hopper/a.h:9): no kernel image", "no-code", "xformers", "Hopper"),
    ("RuntimeError: FlashAttention only supports Ampere GPUs or newer.", "no-code", "flash-attn", "sdpa"),
    ('File "a.py", line 1\nassert ON, "SM89 kernel is not available."', "other-torch", "sageattention", ""),
    ("Found Tesla P40 which is too old to be supported by the triton GPU compiler", "no-code", "triton", "compile off"),
    ("ptxas fatal : Value 'sm_121a' is not defined for option 'gpu-name'", "too-old", "triton", "torch 2.10"),
    ("ptxas-blackwell fatal : Value 'sm_110a' is not defined for option 'gpu-name'", "too-old", "triton", "torch 2.12"),
    (f"{NO_IMAGE}\ntorch 2.9.1+cu128 on a Jetson AGX Thor", "no-code", "torch", "cu130"),
    ('Error: at 1:0:\n^\nValueError("type fp8e4nv not supported in this architecture.', "no-dtype", "triton", "e5m2"),
    (traceback("RuntimeError: cutlassF: no kernel found to launch!", "/a/run.py"), "no-dtype", "torch", "float16"),
    ("RuntimeError: Triton Error [CUDA]: device kernel image is invalid", "driver-too-old", None, "TRITON_PTXAS_PATH"),
    ("RuntimeError: Error 802: system not yet initialized", "driver-broken", None, "fabric"),
    ("Failed to initialize NVML: Driver/library version mismatch", "driver-broken", None, "Restart"),
    ("OSError: CUDA_HOME environment variable is not set. torch 2.8.0+cu126", "no-toolkit", None, "toolkit 12.6"),
]


@pytest.mark.parametrize(("text", "code", "package", "words"), CASES, ids=range(len(CASES)))
def test_the_cause_is_named(text, code, package, words):
    found = diagnosed(text)
    assert faults(found) == [(code, package)]
    assert words in found["findings"][0]["cause"] + str(found["findings"][0]["fixes"])


def test_publishing_changes_no_finding_and_may_be_repeated():
    for text, *_ in CASES:
        whole = pasted.read(io.BytesIO(text.encode()))
        public = privacy.anonymous(whole)
        assert privacy.anonymous(public) == public, text
        before, after = ([(x.code, x.package, x.fixes) for x in rules.diagnose(one)] for one in (whole, public))
        assert before == after, text


def test_every_kind_of_error_has_a_rule():
    assert error_patterns._ERRORS.keys() == errors._RULES.keys()


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("Found GPU0 NVIDIA GB10 which is of cuda capability 12.1.", ("needless-warning", "torch")),
        ("Sage Attention is not installed!", ("missing", "sageattention")),
        ("No module named 'flash_attn', falling back to sdpa", ("missing", "flash-attn")),
        (
            traceback("ModuleNotFoundError: No module named 'triton'", "xformers/__init__.py").replace(
                "forward", "_is_triton_available"
            ),
            ("missing", "triton"),
        ),
    ],
)
def test_a_harmless_message_is_only_a_note(text, note):
    found = diagnosed(text)
    assert (faults(found), notes(found)) == ([], [note])
