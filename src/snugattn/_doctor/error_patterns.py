"""Patterns for the error messages that the doctor knows, and `excerpt`, which cuts a message down to what they match.

Rules read only excerpts, and only excerpts are published. So a pattern here is fixed words, with narrow slots for
numbers and identifiers: a wildcard would carry a user's text into a public report.
"""

import bisect
import builtins
import itertools
import re
from collections.abc import Iterator

from . import paths

_Q = "[`'\"]?"  # chat programs and people drop quotes
_FLASH = r"[Ff]lash[ _-]?[Aa]tt(?:entio)?n[ -]?[23]?"
_OPTIONAL = "flash_attn(?:_interface|_3|_2_cuda)?|sageattention|sageattn3|triton|xformers|bitsandbytes"
_CHANGING = r"(?:triton|flash_attn|sageattention)(?:\.\w{1,40}){0,4}"  # names come and go between their releases

# Names that programs often ask of a torch that is too old, and the release that brought each.
NEW_IN_TORCH = {
    **dict.fromkeys(("compiler", "float8_e4m3fn", "float8_e5m2"), "2.1"),
    **dict.fromkeys(("uint16", "uint32", "uint64", "get_default_device", "xpu"), "2.3"),
    **dict.fromkeys(("custom_op", "register_fake", "RMSNorm", "rms_norm"), "2.4"),
    "scaled_dot_product_attention": "2.0",
    "enable_gqa": "2.5",
    "int1": "2.6",
    "accelerator": "2.6",
    "float8_e8m0fnu": "2.7",
    "float4_e2m1fn_x2": "2.8",
}

# The patterns of each kind of error. If a message matches several kinds, the first here decides.
_ERRORS = {
    "amd-no-code": (
        r"(?:HIP|ROCm) error: (?:[Ii]nvalid device function|no kernel image|device kernel image is invalid)",
        r"hipError(?:NoBinaryForGpu|InvalidDeviceFunction|InvalidImage)",
        r"rocBLAS error: Cannot read",
    ),
    "torch-lacks-card": (
        r"with CUDA capability sm_\d{2,3} is not(?: compatible(?: with the current PyTorch installation)?)?",
        r"(?:sm_\d{2,3} )?is not compatible with the current PyTorch installation",
        r"PyTorch no longer supports this GPU",
        r"Minimum and Maximum cuda capability supported by this version of PyTorch",
        r"which is of \w{4,7} capability (?:\(CC\) )?\d{1,2}\.\d",
        r"does not include kernels for this GPU",
        r"invalid value for --gpu-architecture",
    ),
    "no-dtype": (
        r"type fp8\w{2,6} not supported in this architecture",
        r"Feature '[\w. ]{0,30}bf16[\w. ]{0,30}' requires \.target sm_\d\d",
        r"Bfloat16 is only supported on GPUs with compute capability",
        r"FlashAttention only supports? fp16(?: and|,) bf16",
        r"cutlass[FB]: no kernel found to launch",
    ),
    "no-code": (
        r"(?:CUDA [Ee]rror: )?no kernel image(?: is available(?: for execution on the device)?)?",
        r"no kernel found to launch",
        r"(?:CUDA error: )?invalid device function",
        r"named symbol not found",
        r"FATAL: (?:kernel `?\w{1,80}`?|this function) is for sm\d{2,3}",
    ),
    "card-refused": (
        r"FlashAttention only supports Ampere GPUs or newer",
        r"Unsupported CUDA architecture: sm\d{2,3}",
        r"SM\d{2,3} kernel is not available",
    ),
    "card-too-old-for-triton": (r"too old to be supported by the [Tt]riton GPU compiler",),
    "triton-does-not-compile": (r"PassManager::run failed",),
    "card-too-new-for-triton": (
        r"Value 'sm_\d{2,3}[af]?' is not defined for option 'gpu-name'",
        r"'sm_\d{2,3}[af]?' is not a recognized processor",
        r"computeCapability not supported",
    ),
    "no-operator": (rf"No operator found for(?: {_Q}memory_efficient_attention_(?:for|back)ward{_Q})?",),
    "no-attention": (
        r"(?:has no attribute|cannot import name) 'memory_efficient_attention'",
        r"mslk could not be imported",
        r"xFormers wasn't build with CUDA support",
        r"No such operator xformers::\w{1,80}",
    ),
    "flash-attn-for-xformers": (r"Requires Flash-Attention version >=[\d.]{1,9},<=[\d.]{1,9} but got \d[\d.]{0,7}\d",),
    "out-of-resources": (
        r"out of resource(?:: (?:\w{1,80} )?(?:shared memory|tensor memory|threads),? ?|: )?"
        r"(?:Required: \d{1,9},? Hardware limit: ?\d{1,9})?",
    ),
    "image-invalid": (r"(?:Triton Error \[CUDA\]: |CUDA error: )?device kernel image is invalid",),
    "invalid-argument": (
        r"(?:CUDA [Ee]rror|Triton Error \[CUDA\]|\.(?:h|cuh?)(?::\d{1,5})?\)): invalid (?:configuration )?argument",
    ),
    "strides": (
        r"stride\(-?\d\) INTERNAL ASSERT FAILED",
        r"(?:query|key|value|attn_bias|LSE) is not correctly aligned",
        r"Expected \w{1,20}\.stride\(-?\d\)",
        r"AssertionError: (?:Expected|expected size \d{1,9}==\d{1,9},) stride",
    ),
    "bitsandbytes-cuda": (
        r"CUDA Setup failed despite (?:GPU|CUDA) being available",
        r"Could not (?:find the bitsandbytes CUDA binary|load bitsandbytes native library)",
        r"Configured (?:CUDA|ROCm) binary not found",
        r"bitsandbytes library load error",
        r"bitsandbytes was compiled without GPU support",
        r"CUDA SETUP: Required library version not found",
        r"undefined symbol: c(?:get_col_row_stats|adam32bit_g\w{1,12}|(?:de)?quantize_blockwise_\w{1,12})",
    ),
    "torch-dll": (
        rf"Error loading {_Q}torch/lib/\w{{1,60}}\.dll{_Q}",
        rf"torch/lib/\w{{1,60}}\.dll{_Q} or one of its",  # a path with spaces separates this from "Error loading"
    ),
    "cudnn-missing": (
        r"libcudnn\w{0,30}\.so[.\d]{0,8}: cannot open shared object",
        r"Unable to load any of \{libcudnn\w{0,30}\.so[.\d]{0,8}",
        r"Could not locate cudnn\w{1,30}\.dll",
    ),
    "cudnn": (
        r"cuDNN version incompatibility",
        r"Could not load (?:library (?:lib)?cudnn\w{0,30}|symbol cudnn\w{1,60})",
        r"CUDNN_STATUS_(?:SUBLIBRARY_)?(?:VERSION_MISMATCH|LOADING_FAILED)",
        r"(?:GET|FIND) was unable to find an engine(?: to execute this computation)?",
        r"libcudnn\w{0,30}\.so[.\d]{0,8}: undefined symbol",
    ),
    "old-system": (r"version [`']GLIBC(?:XX)?_[\d.]{1,8}' not found",),
    "does-not-link": (
        r"undefined symbol(?:: \w{1,300})?",
        r"DLL load failed(?: while importing \w{1,80})?",
        r"WinError 12[67]\b",
        r"lib(?:cu|nv|nccl|c10|torch)\w{0,30}\.so[.\d]{0,8}: cannot open shared object",
        r"could not be located in the dynamic link library",
        r"\.(?:pyd|dll)'? \(or one of its dependencies\)",
        r"Could not load this library",
        r"operator torchvision::\w{1,40} does not exist",
        r"Could not run 'torchvision::\w{1,40}' with arguments from the 'CUDA' backend",
        r"module 'torchvision' has no attribute 'extension'",
        r"Couldn't load custom C\+\+ ops",
        r"PyTorch and (?:torchvision|TorchAudio) were compiled with different CUDA",
    ),
    "numpy": (r"compiled using NumPy 1\.x cannot be run in", r"Numpy is not available", r"_ARRAY_API not found"),
    "old-driver": (
        r"driver on your system is too old(?: \(found version \d{4,5}\))?",
        r"driver version is insufficient",
        r"Likely using older driver or on CPU machine",
        r"(?:the provided PTX was compiled with an )?unsupported toolchain",
    ),
    "driver-broken": (
        r"Failed to initialize NVML(?:: (?:Driver/library version mismatch|Unknown Error))?",
        r"NVIDIA-SMI has failed",
        r"nvidia-smi cannot be run",
        r"Error 80[234]: (?:system not yet initialized|system has unsupported display driver|forward compatibility)",
        r"forward compatibility was attempted on non supported HW",
        r"CUDA unknown error",
    ),
    "no-gpu": (
        r"Found no NVIDIA driver on your system",
        r"No (?:CUDA|HIP) GPUs are available",
        r"Torch is not able to use GPU",
    ),
    "cpu-only": (r"Torch not compiled with CUDA(?: enabled)?",),
    "no-headers": (
        r"Python\.h['\"]?(?:: No such file| not found| file not found)",
        r"Failed to find Python libs",
        r"cannot open (?:input )?file 'python3\d{0,2}\.lib'",
    ),
    "no-compiler": (r"Failed to find (?:C compiler|MSVC|Windows SDK)", r"Compiler: cl is not found"),
    "no-libcuda": (r"cannot find -lcuda\b", r"libcuda\.so cannot found"),
    "launcher-failed": (r"\b(?:cuda_utils|hip_utils|__triton_launcher)\.c'", r"'-lcuda'"),
    "no-toolkit": (
        r"CUDA_HOME (?:environment variable is not set|does not exist)",
        r"detected CUDA version \([\d.]{1,8}\) mismatches the version that was used to compile",
        r"Unsupported gpu architecture 'compute_\d{2,3}[af]?'",
        r"FlashAttention is only supported on CUDA [\d.]{1,5} and above",
    ),
    "other-wheel": (r"is not a supported wheel on this platform",),
    "flash-attn-not-built": (
        rf"(?:Failed building wheel for|Failed to build|Could not build wheels for) {_Q}flash[-_]attn(?![\w-])",
    ),
    "not-published": (r"No matching distribution found for (?:torch|torchvision|torchaudio|triton|xformers)(?![\w-])",),
    "old-torch": (
        r"(?:module 'torch(?:\.nn|\.nn\.functional|\.library)?' has no attribute"
        rf"|scaled_dot_product_attention\(\) got an unexpected keyword argument) '(?:{'|'.join(NEW_IN_TORCH)})'",
    ),
    "other-release": (
        rf"cannot import name '\w{{1,80}}' from '{_CHANGING}'",
        rf"module '{_CHANGING}' has no attribute '\w{{1,80}}'",
        rf"No module named {_Q}(?:triton|flash_attn|sageattention)\.\w{{1,80}}{_Q}",
    ),
    "missing": (
        rf"No module named {_Q}(?:{_OPTIONAL}|torch|torchvision|torchaudio)(?!\w|\.\w){_Q}",
        rf"No package metadata was found for (?:{_FLASH}|bitsandbytes|triton)",
        rf"the {_Q}(?:sageattention|flash-attn){_Q} package must be installed first",
        r"assert FLASH_ATTN_[23]_AVAILABLE",
        r"the package (?:flash_attn\w{0,10}|for FlashAttention\d) (?:seems to be not|doesn't seem to be) installed",
        r"not found in your environment: flash_attn",
        r"(?:Flash|Sage) Attention (?:3 )?backend '\w{1,40}' is not usable because of missing package",
        rf"(?:{_FLASH}|Sage ?[Aa]ttention) is not (?:installed|available)",
        r"Cannot find a working triton installation",
    ),
    "out-of-memory": (r"(?:CUDA |HIP )?out of memory", r"Allocation on device"),
}
_PATTERNS = {kind: [re.compile(pattern) for pattern in patterns] for kind, patterns in _ERRORS.items()}

_EXCEPTIONS = {
    *(name for name in dir(builtins) if name.endswith(("Error", "Exception"))),
    *("AcceleratorError", "BackendCompilerFailed", "CalledProcessError", "CompilationError", "InductorError"),
    *("OutOfMemoryError", "OutOfResources", "PTXASError", "TritonMissing"),
}
_EXCEPTION = re.compile(r"(?:\w{1,40}\.){0,6}(\w{1,40})")
# How a program says that it carries on without something.
CARRIES_ON = re.compile(
    r"\b(?:[Ff]all(?:ing|s)? ?back|will not be enabled|Error caught was|Could not load sageattention|attention instead"
    r"|Warning|WARNING)\b"
)
LIBRARY = re.compile(r"(?<![^\s\"'`(\[{,=])[^\s\"'`(\[{,=]{1,600}\.(?:so(?:\.\d+)*|pyd|dll|cuh?|h|hpp|cpp|hip)\b")
# What a rule may want to know besides the error itself. These count only in a message that has a known error.
_DETAILS = (
    LIBRARY,
    CARRIES_ON,
    *map(
        re.compile,
        (
            r"\[?WinError \d{1,4}\]?",
            r"compiled against \([\d, ]{1,12}\) but (?:found runtime version|linked against) \([\d, ]{1,12}\)",
            r"returned non-zero exit status \d{1,10}",
            r"is not a package",
            r"\b(?:Assertion|Import|Runtime|Value)Error\b",  # where a sentence quotes the error
            r"\bgfx[0-9a-f]{3,4}\b",
            # xformers' reasons for refusing a call.
            r"query : shape=\([\d, ]{1,60}\) \(torch\.\w{1,12}\)",
            r"dtype=torch\.\w{1,12}|device=cpu",
            r"requires device with capability [<>=]{1,2} \(\d+, \d\) but your GPU has capability \(\d+, \d\)",
            r"max\(query\.shape\[-1\](?:,| !=) value\.shape\[-1\]\) > \d{1,5}",
            r"attn_bias type is <class '(?:torch|xformers)[\w.]{1,80}'>",
            r"Sm\d\d does not have enough shared-memory",
            r"bf16 is only supported on A100\+ GPUs|operator wasn't built|dropout > 0\.0",
        ),
    ),
)


def _with_public_paths(message: str) -> str:
    lines = (" ".join(line.split()) for line in message.splitlines())
    return LIBRARY.sub(lambda path: paths.public_library(path[0]), "\n".join(filter(None, lines)))


def _matches(text: str) -> Iterator[tuple[str, re.Match[str]]]:
    """Yields (kind, match) for each known error. A line break counts as a space, since consoles wrap messages."""
    flat = text.replace("\n", " ")
    return ((kind, found) for kind, patterns in _PATTERNS.items() for x in patterns for found in x.finditer(flat))


def find_in(lines: list[str]) -> dict[int, int]:
    """Maps the index of the first line of each known error to the index of its last line."""
    public = [_with_public_paths(line) for line in lines]
    starts = list(itertools.accumulate(len(line) + 1 for line in public))
    spans = sorted(found.span() for _, found in _matches("\n".join(public)))
    return {bisect.bisect(starts, start): bisect.bisect(starts, end - 1) for start, end in spans}


def kind_of(message: str) -> str | None:
    return next((kind for kind, _ in _matches(_with_public_paths(message))), None)


def excerpt(message: str) -> str:
    """The known phrases of a message, after its exception's name if that is a standard one. All else is left out."""
    text = _with_public_paths(message)
    flat = text.replace("\n", " ")
    kept = [found.span() for _, found in _matches(text)]
    if kept:
        kept += [found.span() for pattern in _DETAILS for found in pattern.finditer(flat)]
    if (exception := _EXCEPTION.match(flat)) and exception[1] in _EXCEPTIONS:
        kept.append(exception.span(1))
    pieces: list[str] = []
    reached = 0
    for start, end in sorted(kept):
        if pieces and start > reached:
            gap = text[reached:start]
            is_punctuation = len(gap) < 6 and not gap.strip(" .,:'\"`()[]")
            pieces.append(gap if is_punctuation else "\n" if "\n" in gap else f" {paths.HIDDEN} ")
        pieces.append(flat[max(start, reached) : end])
        reached = max(reached, end)
    return "".join(pieces) or paths.HIDDEN
