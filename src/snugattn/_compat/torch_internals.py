"""The private names of torch that we use, except those in `tracing`. Every supported release has them all."""

import functools
import operator
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import _C, _compile, _decomp
from torch._subclasses import fake_tensor, functional_tensor
from torch.utils import _device, _python_dispatch, _pytree

from . import tracing

_Function = TypeVar("_Function", bound=Callable[..., Any])
_PRECISION_BY_BACKEND = hasattr(torch.backends.cuda.matmul, "fp32_precision")
_TELLS_EXPORTS = hasattr(torch.compiler, "is_exporting")  # since torch 2.7


def _may_autocast_on_a_mac() -> bool:
    return _C._is_any_autocast_enabled() or torch.is_autocast_enabled("mps")  # which the first leaves out


# Quicker forms of public functions.
may_autocast = _may_autocast_on_a_mac if torch.backends.mps.is_built() else _C._is_any_autocast_enabled
is_deterministic = _C._get_deterministic_algorithms
fills_new_memory = _C._get_deterministic_algorithms
empty_on_current_gpu: Any = _C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
# A CPU build has none of these three, and launches no kernel.
current_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)
current_device: Any = getattr(_C, "_cuda_getDevice", None)
is_capturing: Any = getattr(_C, "_cuda_isCurrentStreamCapturing", None)
never_compiled: Callable[[Callable[..., Any]], Callable[..., Any]] = _compile._disable_dynamo

# PyTorch's own attention, whatever has been patched, and the number of the `SDPBackend` that it would use for a call.
stock_attention: Callable[..., torch.Tensor] = _C._nn.scaled_dot_product_attention
choose_attention: Callable[..., int] = torch._fused_sdp_choice
_flash_allowed, _efficient_allowed = _C._get_flash_sdp_enabled, _C._get_mem_efficient_sdp_enabled
_cudnn_allowed, _math_allowed = _C._get_cudnn_sdp_enabled, _C._get_math_sdp_enabled
_attention_priorities: Any = _C._get_sdp_priority_order  # type: ignore[attr-defined]

# Context managers that switch one layer of PyTorch's dispatcher off.
below_autograd = _C._AutoDispatchBelowAutograd
without_dispatch_modes = _python_dispatch._disable_current_modes
without_functorch = _C._DisableFuncTorch

# The dispatch keys at which torch.func's transforms, and the legacy vmap, first see a call.
FUNCTORCH_KEY, LEGACY_VMAP_KEY = "FuncTorchDynamicLayerFrontMode", "Batched"
_is_legacy_batched = _C._functorch.is_legacy_batchedtensor
_LEGACY_VMAP_LEVELS = 64

# The dispatch mode in which the compiler and export rewrite the writes to a tensor.
FUNCTIONALIZATION = functional_tensor.FunctionalTensorMode
# If that mode raises this, Dynamo runs the function eagerly and compiles those that it calls. `fullgraph` raises too.
CannotCompile = fake_tensor.UnsupportedFakeTensorException

# For a tensor subclass that has no memory of its own.
no_torch_function: Any = _C._disabled_torch_function_impl
map_leaves: Callable[..., Any] = _pytree.tree_map_only
wrapper_tensor: Callable[..., Any] = torch.Tensor._make_wrapper_subclass

# The stack of function modes, such as `with torch.device(...)`.
_modes_enabled = _C._is_torch_function_mode_enabled
_count_modes, _mode_at = _C._len_torch_function_stack, _C._get_function_stack_at
_pop_mode, _push_mode = _C._pop_torch_function_stack, _C._push_on_torch_function_stack


def attention_switches() -> tuple[object, ...]:
    """The settings of `sdpa_kernel`, on which `choose_attention` depends."""
    return _flash_allowed(), _efficient_allowed(), _cudnn_allowed(), _math_allowed(), *_attention_priorities()


def version_of(tensor: torch.Tensor) -> int:
    """How often the tensor has been changed in place, as far as autograd knows. An inference tensor has no count."""
    return tensor._version


def has_tracing_mode() -> bool:
    """Whether one of PyTorch's own dispatch modes is active, which record or fake the operators and not only watch."""
    return any(mode.is_infra_mode() for mode in _python_dispatch._get_current_dispatch_mode_stack())


def unseen_stock_attention(*arguments: Any) -> torch.Tensor:
    """`stock_attention`, with every argument by position, hidden from the function modes that have had their turn."""
    *positional, scale, enable_gqa = arguments
    if torch.compiler.is_compiling() or not _count_modes():
        return stock_attention(*positional, scale=scale, enable_gqa=enable_gqa)
    with _C.DisableTorchFunction():
        return stock_attention(*positional, scale=scale, enable_gqa=enable_gqa)


def is_in_backward() -> bool:
    """Whether autograd is running on this thread, as it is while checkpointing recomputes."""
    return _C._current_graph_task_id() != -1


def function_modes() -> list[Any]:
    """The function modes that would see a call now, innermost first."""
    count = _count_modes()
    if not count or not (torch.compiler.is_dynamo_compiling() or _modes_enabled()):  # older compilers cannot ask that
        return []
    return [_mode_at(place) for place in range(count - 1, -1, -1)]


def only_sets_device(mode: object) -> bool:
    """Whether a function mode is that of `torch.set_default_device` or `with torch.device(...)`."""
    return isinstance(mode, _device.DeviceContext)


@contextmanager
def outermost_function_mode(mode: torch.overrides.TorchFunctionMode) -> Iterator[None]:
    """Enters a mode beneath those that are active, so that it sees only the calls that they pass on."""
    active = [_pop_mode() for _ in range(_count_modes())]
    try:
        with mode:
            for other in reversed(active):
                _push_mode(other)
            try:
                yield
            finally:
                for _ in active:
                    _pop_mode()
    finally:
        for other in reversed(active):
            _push_mode(other)


def call_in_mode(mode: torch.overrides.TorchFunctionMode, function: Callable[..., Any], *arguments: Any) -> Any:
    """Under Dynamo, calls a function in a mode. Within checkpointing or `cond`, Dynamo refuses a plain `with`."""
    from torch._dynamo import utils

    def call() -> Any:
        with mode:
            try:
                return function(*arguments)
            except Exception as error:  # under Python 3.10, torch 2.6 cannot trace one that leaves a `with`
                failure = error
        raise failure

    unchecked = getattr(utils, "_disable_side_effect_safety_checks_for_current_subtracer", None)
    return call() if unchecked is None else unchecked(call)


def call_innermost_mode(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Hands a call on plain tensors to the innermost function mode, which is off while it handles it."""
    mode = _pop_mode()
    try:
        return mode.__torch_function__(function, (), args, kwargs)
    finally:
        _push_mode(mode)


def name_as_stock_attention(function: Callable[..., Any]) -> None:
    """Makes `torch.overrides.resolve_name` answer for the function as it does for PyTorch's attention."""
    names: dict[Any, Any] = torch.overrides._get_overridable_functions()[1]
    names[function] = names.get(stock_attention)


def overrides_functions(argument: object) -> bool:
    """Whether the argument's `__torch_function__` would be asked about a call of one of torch's functions now."""
    overrides = getattr(type(argument), "__torch_function__", no_torch_function) is not no_torch_function
    return overrides and _C._is_torch_function_enabled()


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without importing the compiler, which takes seconds."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiled
def compiler_name() -> str:
    """Under Dynamo, the name of the back end that will get the graph, such as "inductor". Nothing for an export."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    output = InstructionTranslator.current_tx().output
    splitter = getattr(output.compiler_fn, "__self__", None)  # DistributedDataParallel puts one before the back end
    compiler = getattr(splitter, "backend_compile_fn", output.compiler_fn)
    return "" if output.export or tracing.is_exporting() else getattr(compiler, "__name__", "")


@constant_when_compiled
def autograd_functions_being_traced() -> int:
    """How many calls of `autograd.Function.apply` Dynamo is inside. It shows the code within no sign of them."""
    return sum(frame.f_code.co_name == "call_apply" for frame, _ in traceback.walk_stack(sys._getframe()))


def unary_operator_behind(tensor: torch.Tensor) -> str:
    """Under Dynamo, the name of the Python operator that made a tensor from one other, such as "abs", or nothing."""
    from torch._dynamo.comptime import comptime

    comptime(_note_operator)
    return _noted_operator()


_noted = threading.local()
_UNARY = (operator.abs, operator.neg, operator.pos, operator.invert)


def _note_operator(context: Any) -> None:
    node = context.get_local("tensor").as_proxy().node
    _noted.operator = ""
    if node.target in _UNARY and getattr(node.args[0], "target", None) not in _UNARY:
        _noted.operator = node.target.__name__


@constant_when_compiled
def _noted_operator() -> str:
    return _noted.operator  # type: ignore[no-any-return]


def running_modules() -> list[torch.nn.Module]:
    """The modules that this thread is inside a call of, innermost first."""
    found, code = [], torch.nn.Module._call_impl.__code__
    frame = sys._getframe().f_back
    while frame is not None:
        if frame.f_code is code:
            found.append(frame.f_locals["self"])
        frame = frame.f_back
    return found


def compiles_backward() -> bool:
    """Whether compiled autograd is on. Asking must not import the compiler, which takes seconds."""
    return getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without its tests for torch.func's transforms."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc, no-any-return]


def have_tangents(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether any tensor has a tangent. It works in a compiled graph too, which enters forward mode outside Python."""
    return _C._is_fwd_grad_enabled() and any(torch._unpack_dual(tensor, 0)[1] is not None for tensor in tensors)


def may_have_derivative(tensor: torch.Tensor) -> bool:
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return not torch.compiler.is_compiling() and tracing.is_transformed()


def may_be_learnt(tensor: torch.Tensor) -> bool:
    """Whether a float tensor may be asked for a derivative: now, or when the program that is being exported runs."""
    may_export = tracing.is_exporting() if _TELLS_EXPORTS else torch.compiler.is_compiling()
    return (tensor.requires_grad and torch.is_grad_enabled()) or tracing.is_transformed() or may_export


class PlainDispatchMode(_python_dispatch.TorchDispatchMode):
    """A dispatch mode that is never used under the compiler, and so need not import it, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    return dict(_decomp.decomposition_table)


def decomposition_of(overload: Any) -> Callable[..., Any] | None:
    """The function that computes an ATen operator with simpler ones, if PyTorch has one."""
    return _decompositions().get(overload)


@contextmanager
def with_autograd() -> Iterator[None]:
    """Lets autograd record a graph of its own, even inside an operator, `inference_mode` or checkpointing."""
    keys = _C.DispatchKey.AutogradFunctionality, _C.DispatchKey.ADInplaceOrView  # type: ignore[attr-defined]
    with (
        torch.inference_mode(False),
        _C._SetExcludeDispatchKeyGuard(keys[0], False),
        _C._SetExcludeDispatchKeyGuard(keys[1], False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
        if _C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]
        else nullcontext(),
    ):
        yield


def is_functionalized() -> bool:
    """Whether `torch.func.functionalize` is active, under which no autograd function can run."""
    return any(transform.key().name == "Functionalize" for transform in _C._functorch.get_interpreter_stack() or ())


def base_in_graph(tensor: Any) -> torch.Tensor:
    """Under `FUNCTIONALIZATION`, the tensor that the graph has made this one a view of, or else this one."""
    base = getattr(tensor, "_inference_mode_base", None) if torch.is_inference_mode_enabled() else tensor._base
    return tensor if base is None else base  # type: ignore[no-any-return]


def has_merged_inputs() -> bool:
    """Under `FUNCTIONALIZATION`, whether the graph takes one base in place of inputs that interleave or overlap.

    AOTAutograd merges them if one is written. The only trace of that is its wrapper's function on the stack.
    """
    from torch._functorch._aot_autograd import runtime_wrappers  # it takes seconds to import

    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_globals is vars(runtime_wrappers))
    return any(isinstance(frame.f_locals.get("self"), runtime_wrappers.AOTSyntheticBaseWrapper) for frame in frames)


def is_legacy_batched(first: torch.Tensor, second: torch.Tensor | None) -> bool:
    """Whether either tensor has an axis of the legacy vmap, which `is_grads_batched` and `vectorize` use."""
    return _is_legacy_batched(first) or (second is not None and _is_legacy_batched(second))


def over_legacy_batch(tensors: Sequence[Any], run: Callable[..., tuple[Any, Any]]) -> list[torch.Tensor]:
    """Takes one legacy vmap axis off, calls `run(tensors, axes, size)` for (results, their axes), and puts it back."""
    for level in range(_LEGACY_VMAP_LEVELS):
        # A tensor that lacks the level is expanded to the size that is given.
        bare = [torch._remove_batch_dim(x, level, 0, 0) if _is_legacy_batched(x) else None for x in tensors]
        axes = [None if x is None or x.shape[0] == 0 else 0 for x in bare]
        if 0 in axes:
            given: list[Any] = [x if axis is None else own for x, own, axis in zip(tensors, bare, axes, strict=True)]
            found = zip(*run(given, axes, given[axes.index(0)].shape[0]), strict=True)
            return [x if axis is None else torch._add_batch_dim(x, axis, level) for x, axis in found]
    raise ValueError("the stack of gradients must not be empty")


def is_foreign(operand: object) -> bool:
    """Whether the operand's type, neither plain nor a tracer's, may give PyTorch's attention a meaning of its own."""
    kind = type(operand)
    return (
        kind not in tracing.PLAIN_TYPES and hasattr(kind, "__torch_function__") and "_subclasses" not in kind.__module__
    )


def jagged_axis(nested: Any) -> int:
    return nested._ragged_idx  # type: ignore[no-any-return]


def jagged_bounds(nested: Any) -> dict[str, Any]:
    """A jagged tensor's shortest and longest length, where known. Later operators would wait for the GPU for them."""
    return {"min_seqlen": nested._maybe_min_seqlen, "max_seqlen": nested._maybe_max_seqlen}


def allows_tf32() -> bool:
    """Whether float32 matmuls may use TF32. torch 2.9 added a second setting, after whose use the first raises."""
    matmul = torch.backends.cuda.matmul
    return bool(matmul.fp32_precision == "tf32" if _PRECISION_BY_BACKEND else matmul.allow_tf32)


# PyTorch's fused attention kernels. The functions in `torch` cost the host less than those in `torch.ops`.
_aten = torch.ops.aten
_Operator = Callable[..., Any]
cpu_flash: _Operator = torch._scaled_dot_product_flash_attention_for_cpu
cpu_flash_backward: _Operator = _aten._scaled_dot_product_flash_attention_for_cpu_backward.default
efficient: _Operator = torch._scaled_dot_product_efficient_attention
efficient_backward: _Operator = _aten._scaled_dot_product_efficient_attention_backward.default
varlen: _Operator = _aten._efficient_attention_forward.default  # the same kernel, with cu_seqlens
varlen_backward: _Operator = _aten._efficient_attention_backward.default
flash: _Operator = torch._scaled_dot_product_flash_attention
flash_backward: _Operator = _aten._scaled_dot_product_flash_attention_backward.default
cudnn: _Operator = torch._scaled_dot_product_cudnn_attention
cudnn_backward: _Operator = _aten._scaled_dot_product_cudnn_attention_backward.default
CPU_FLASH_TAKES_GROUPS = torch.__version__ >= (2, 11)  # type: ignore[operator]
# The devices on which autocast is known to cast FlexAttention's operands.
FLEX_AUTOCASTS_ON = ("cpu", "cuda") if torch.__version__ >= (2, 11) else ()  # type: ignore[operator]

running_node: Callable[[], Any] = _C._current_autograd_node
# Returns None if no hooks would pack a tensor that autograd saves now. Older releases cannot tell, and never say so.
saved_tensor_hooks: Callable[[bool], Any] = getattr(_C._autograd, "_top_saved_tensors_default_hooks", lambda _: ())


def saved_by(node: Any) -> tuple[Any, ...]:
    """The query, key, value, mask, output and log-sum-exp that the node of one of those kernels has saved."""
    mask = getattr(node, "_saved_attn_mask" if hasattr(type(node), "_saved_attn_mask") else "_saved_attn_bias", None)
    lse = node._saved_logsumexp if hasattr(type(node), "_saved_logsumexp") else node._saved_log_sumexp
    return node._saved_query, node._saved_key, node._saved_value, mask, node._saved_output, lse


def generator_state_saved_by(node: Any) -> tuple[torch.Tensor, torch.Tensor]:
    if hasattr(type(node), "_saved_rng_state"):
        return node._saved_rng_state, node._saved_unused
    return node._saved_philox_seed, node._saved_philox_offset


def likeness_test(*tensors: torch.Tensor) -> Callable[..., bool]:
    """A quick test of whether tensors are like these, and the dispatcher is in the state that it is in now.

    It compares the type, dispatch keys, dtype, device, shape, strides and `requires_grad`, and so sees lazy tensors,
    dispatch modes, tracers and torch.func. It fails if one tensor is given twice.
    """
    sizes, strides = [list(x.shape) for x in tensors], [list(x.stride()) for x in tensors]
    guards: Any = _C._dynamo.guards  # type: ignore[attr-defined]
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check  # type: ignore[no-any-return]


# Whether a matmul of half-precision operands can return float32, on a GPU.
WIDE_PRODUCTS = {"dtype", "dtype_out"} <= set(_aten.baddbmm.overloads())
