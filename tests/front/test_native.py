"""The C++ module must make the launches that Python makes, and leave to Python whatever is out of the ordinary.

Without a GPU it is built for real, and launches into a stand-in for NVIDIA's driver.
"""

import random
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import snugattn
from snugattn import masks
from snugattn._backends.runtime import cuda_driver
from snugattn._backends.triton.variant import LISTS
from snugattn._core import mask_cache
from snugattn._front import native

from support.children import run_code
from support.driver import replace_driver
from support.kv_caches import Scene
from support.memory import peak_bytes
from support.recording import python_calls
from support.sites import leaves, operands, served
from support.versions import needs_gluon

pytestmark = pytest.mark.skipif(native.build._command() is None, reason="needs Linux, g++ and Python's headers")

HALF = torch.float16
sdpa = snugattn.scaled_dot_product_attention


def padding(batches, keys):
    return (torch.arange(keys) < torch.linspace(keys // 2, keys, batches)[:, None])[:, None, None]


# (batches, heads, queries, keys, head size), and the options for that shape.
CALLS = {
    "self": ((2, 4, 1030, 1030, 40), lambda *_: {}),
    "cross": ((1, 2, 1100, 77, 40), lambda *_: {"scale": 0.2}),
    "causal": ((2, 4, 70, 70, 64), lambda *_: {"mask": masks.Causal()}),
    "decoding": ((2, 4, 1, 3000, 64), lambda b, q, k: {"mask": padding(b, k)}),
    "expanded mask": ((2, 4, 200, 200, 64), lambda b, q, k: {"mask": padding(b, k).expand(-1, 4, q, -1)}),
    "small mask": ((1, 1, 130, 130, 64), lambda b, q, k: {"mask": torch.rand(q, k) < 0.9}),
    "window and mask": ((2, 4, 200, 200, 64), lambda b, q, k: {"mask": masks.Window(50, 0) & (torch.rand(q, k) < 0.9)}),
    "lengths": (
        (2, 4, 200, 200, 64),
        lambda b, q, k: {"mask": masks.KeyLengths(torch.tensor([k, 9])) & masks.Causal()},
    ),
    "packed": ((1, 4, 200, 200, 64), lambda b, q, k: {"mask": masks.Packed([0, 9, q], [0, 70, k])}),
    "two bands": ((2, 4, 70, 70, 64), lambda *_: {"mask": masks.Causal() & masks.Window(9, None)}),
    "bias": ((2, 4, 70, 77, 64), lambda b, q, k: {"bias": torch.randn(4, q, k, dtype=HALF), "softcap": 9.0}),
    "trained bias": ((40, 4, 49, 49, 32), lambda b, q, k: {"bias": torch.randn(4, q, k, requires_grad=True)}),
}


@contextmanager
def in_python():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "module", None)
        yield


def is_native(output):
    return "snugattn::Attention" in output.grad_fn.name()


def results(inputs, options, trained, attend=snugattn.attention):
    inputs = leaves(*inputs) if trained else inputs
    with torch.set_grad_enabled(trained):
        output = attend(*inputs, **options)
    wanted = [x for x in (*inputs, options.get("bias")) if x is not None and x.requires_grad]
    return [output, *(torch.autograd.grad(output, wanted, output.detach()) if trained else ())]


@pytest.fixture
def refusals():
    """The errors that the stand-in's functions are yet to return."""
    return {"encode": [], "launch": []}


@pytest.fixture
def stream():
    """The current stream, as the stand-in reports it to the module."""
    return SimpleNamespace(handle=1234, is_capturing=False)


@pytest.fixture
def launches(monkeypatch, refusals, stream):
    found = replace_driver(monkeypatch, refusals, stream)
    native.load()
    assert native.module is not None
    yield found
    native.module.forget()


# A process has one copy of the module, which on a GPU must keep the real driver.
with_a_stand_in = pytest.mark.skipif(torch.cuda.is_available(), reason="the tests marked gpu take its place")


@needs_gluon
@with_a_stand_in
@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_it_makes_the_launches_that_python_makes(launches, name, trained):
    def seen(inputs, options):
        launches.clear()
        found = results(inputs, options, trained)
        known = {x.data_ptr(): index for index, x in enumerate(inputs)} | {found[0].data_ptr(): "output"}
        # Other buffers are new in each call, so all that counts is which parameters of a launch share one.
        named = [(*rest, [known.get(x, -addresses.index(x) - 1) for x in addresses]) for *rest, addresses in launches]
        assert all(any(x.data_ptr() in addresses for *_, addresses in launches) for x in found[:4])
        return named, [(x.shape, x.stride(), x.dtype) for x in found]

    (batches, heads, queries, keys, size), options_for = CALLS[name]
    for more in (0, 3):
        inputs, options = (
            operands(batches, heads, queries, keys + more, size, HALF),
            options_for(batches, queries, keys + more),
        )
        with in_python():
            expected = seen(inputs, options)
        assert seen(inputs, options) == seen(inputs, options) == expected
        assert "run" not in python_calls(lambda: results(inputs, options, trained))  # noqa: B023


CACHES = {
    "contiguous": {"held": [2000, 9], "fresh": [1, 1], "appends": False},
    "paged": {"held": [2000, 9], "fresh": [2, 2], "page_size": 16},
    "mixed": {"held": [200, 0], "fresh": [1, 70], "page_size": 5, "packed": True, "chance": random.Random(0)},
}


@needs_gluon
@with_a_stand_in
@pytest.mark.parametrize("name", CACHES)
def test_on_a_cache_it_makes_the_launches_that_python_makes(launches, name):
    scene = Scene(**CACHES[name])
    known = {x.data_ptr(): index for index, x in enumerate((scene.query, *scene.caches, *scene.arguments.values()))}

    def seen():
        launches.clear()
        version = scene.caches[1]._version
        scene.call(mask=masks.Causal("bottom_right") & masks.Window(999, None))
        named = [(*rest, [known.get(x, -addresses.index(x) - 1) for x in addresses]) for *rest, addresses in launches]
        return named, scene.caches[1]._version - version

    with in_python():
        expected = seen()
    assert seen() == seen() == expected
    assert "run" not in python_calls(seen)
    scene.query.requires_grad_()
    with pytest.raises(RuntimeError, match="has no gradient"):
        seen()


@needs_gluon
@with_a_stand_in
@pytest.mark.parametrize("wrap", [torch.detach, torch.from_dlpack], ids=["one storage", "two storages"])
@pytest.mark.parametrize("cache", [0, 1], ids=["keys", "values"])
@pytest.mark.parametrize("name", ["query", "key", "value"])
def test_an_operand_in_a_cache_is_copied_though_a_like_call_was_learnt(launches, name, cache, wrap):
    scene = Scene([20, 9], [2, 2], heads=2)
    given = {"query": scene.query, "key_cache": scene.caches[0], "value_cache": scene.caches[1], **scene.arguments}
    inside, outside = (x[:, :, 4:6] for x in (scene.caches[cache], scene.caches[cache].clone()))

    def is_read_in_place(operand):
        launches.clear()
        snugattn.attention_with_cache(**given | {name: wrap(operand)})
        return any(operand.data_ptr() in addresses for *_, addresses in launches)

    assert [is_read_in_place(x) for x in (inside, outside, outside, inside)] == [False, True, True, False]
    assert "run" not in python_calls(lambda: is_read_in_place(outside))


def constant_mask(length=1030):
    return mask_cache.constant(lambda: padding(2, length).expand(-1, 1, length, -1).contiguous())


def count_lists(launches, call):
    launches.clear()
    call()
    return sum(build.role in LISTS for build, *_ in launches)


@needs_gluon
@with_a_stand_in
@pytest.mark.parametrize("way", [in_python, nullcontext], ids=["Python", "C++"])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_constant_mask_is_listed_once_and_never_copied(launches, way, checkpointed):
    inputs = leaves(*operands(2, 4, 1030, 1030, 64, HALF))

    def layer(mask, query=inputs[0]):
        def attend(*inputs):
            return snugattn.attention(*inputs, mask=masks.Causal() & mask)

        output = (
            checkpoint(attend, query, *inputs[1:], use_reentrant=False) if checkpointed else attend(query, *inputs[1:])
        )
        assert is_native(output) == (way is nullcontext)
        output.backward(output)

    with way():
        for mask in (constant_mask(), constant_mask()):
            # Forward and dQ have the same tiles here, and so the same lists. dK and dV have their own.
            assert count_lists(launches, lambda: layer(mask)) == 2  # noqa: B023
            for query in (inputs[0], inputs[0].contiguous()):
                assert count_lists(launches, lambda: layer(mask, query)) == 0  # noqa: B023
            assert mask.data_ptr() in launches[0][-1]
        raw = mask.clone()
        assert [count_lists(launches, lambda: layer(raw)) for _ in range(2)] == [3 + checkpointed] * 2
        assert raw.data_ptr() not in launches[0][-1]


@needs_gluon
@with_a_stand_in
def test_a_small_call_lists_only_a_constant_mask(launches):
    inputs = operands(2, 1, 130, 130, 64, HALF)

    def seen(way):
        mask, found = constant_mask(130), []
        with way:
            for given in (mask.clone(), mask, mask, mask.clone()):
                found += count_lists(launches, lambda: results(inputs, {"mask": given}, False)), launches[-1][2]  # noqa: B023
        return found

    found = seen(nullcontext())
    assert found == seen(in_python())
    assert found[::2] == [0, 1, 0, 0]
    assert found[1] == found[7] != found[3] == found[5]  # the kernel is told whether it has lists


@needs_gluon
@with_a_stand_in
def test_lists_are_kept_for_each_stream_and_not_from_a_capture(launches, stream):
    inputs, mask = operands(2, 4, 1030, 1030, 64, HALF), constant_mask()

    def count(handle, is_capturing):
        stream.handle, stream.is_capturing = handle, is_capturing
        return [count_lists(launches, lambda: snugattn.attention(*inputs, mask=mask)) for _ in range(2)]

    assert [count(1, True), count(1, False), count(2, False), count(3, True)] == [[1, 1], [1, 0], [1, 0], [0, 0]]


@needs_gluon
@with_a_stand_in
def test_lists_die_with_their_mask_but_not_before_backward(launches):
    inputs = leaves(*operands(2, 4, 1030, 1030, 64, HALF))

    def step():
        output = snugattn.attention(*inputs, mask=constant_mask())
        assert count_lists(launches, lambda: torch.autograd.grad(output, inputs, output.detach())) == 1

    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        step()
    assert peak_bytes(lambda: [step() for _ in range(3)], "cpu") == peak_bytes(step, "cpu")


@needs_gluon
@with_a_stand_in
def test_it_leaves_other_calls_to_python(launches):
    query, key, value = inputs = leaves(*operands(1, 2, 70, 70, 64, HALF))
    with served() as calls:
        assert is_native(sdpa(*inputs))
    assert calls.total() == 1
    with FlopCounterMode(display=False) as counter:
        assert not is_native(sdpa(*inputs))
    assert counter.get_total_flops()
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(sdpa(forward_ad.make_dual(query, key), key, value)).tangent is not None
    with sdpa_kernel(SDPBackend.MATH):
        assert sdpa(*inputs).is_contiguous()
    with torch.autocast("cpu", torch.bfloat16):
        assert [sdpa(*inputs).dtype for _ in range(2)] == [torch.bfloat16] * 2
    with torch.no_grad():
        assert not sdpa(*inputs).requires_grad
    assert not is_native(sdpa(torch._neg_view(query), key, value))
    for wrong in (key.to_sparse(), key.float(), key[:, :, 1:], None):
        with pytest.raises((TypeError, ValueError), match=r"key|value"):
            sdpa(query, wrong, value)
    with pytest.raises(TypeError, match="scale"):
        sdpa(*inputs, scale=[])


@needs_gluon
@with_a_stand_in
def test_its_backward_may_be_anything_that_autograd_allows(launches):
    inputs, mask = leaves(*operands(2, 2, 70, 70, 64, HALF)), torch.rand(70, 70) < 0.9
    output = sdpa(*inputs, mask)
    assert is_native(output)
    mask.zero_()  # it has saved a copy
    d_output = torch.ones_like(output)

    def gradient(incoming=d_output, **options):
        return torch.autograd.grad(output, inputs[0], incoming, retain_graph=True, **options)[0]

    assert "replanned_gradients" not in python_calls(gradient)
    assert "replanned_gradients" in python_calls(lambda: gradient(torch._neg_view(d_output)))
    assert gradient(create_graph=True).requires_grad
    assert gradient(d_output.expand(3, *output.shape), is_grads_batched=True).shape == (3, *inputs[0].shape)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().mT.contiguous().mT, lambda x: x):
        output = sdpa(*inputs, mask)
    assert "replanned_gradients" in python_calls(gradient)
    with in_python():  # as when the module is loaded between forward and its recomputation
        output = checkpoint(sdpa, *inputs, mask, use_reentrant=False)
    assert gradient().shape == inputs[0].shape
    output = sdpa(*inputs, mask)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        native.module.forget()
        assert gradient().shape == inputs[0].shape
    with torch.no_grad():
        inputs[1].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradient()


@needs_gluon
@with_a_stand_in
@pytest.mark.parametrize("in_backward", [False, True])
def test_the_drivers_errors_are_raised_and_a_lack_of_memory_is_tried_once_more(
    monkeypatch, launches, refusals, in_backward
):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    inputs = leaves(*operands(2, 4, 1030, 1030, 40, HALF))
    output = sdpa(*inputs)

    def count_launches():
        launches.clear()
        torch.autograd.grad(output, inputs, output, retain_graph=True) if in_backward else sdpa(*inputs)
        return len(launches)

    expected = count_launches()
    for name, statuses, error in (("launch", [2, 2], torch.OutOfMemoryError), ("encode", [1], cuda_driver.DriverError)):
        refusals[name] += statuses
        with pytest.raises(error, match="CUDA"):
            count_launches()
    refusals["launch"].append(2)
    assert count_launches() == expected > 0
    assert not refusals["launch"]


@pytest.fixture
def on_a_gpu():
    native.load()
    assert native.module is not None
    with torch.device("cuda"):
        yield


@pytest.mark.gpu
@pytest.mark.parametrize("dropout", [0.0, 0.2])
@pytest.mark.parametrize("name", CALLS)
def test_it_gives_pythons_bits(on_a_gpu, name, dropout):
    shape, options_for = CALLS[name]
    inputs, options = operands(*shape, HALF), options_for(shape[0], *shape[2:4]) | {"dropout": dropout}
    torch.use_deterministic_algorithms(name == "self")  # or its dQ is summed in no fixed order
    for trained in (False, True):
        found = []
        for way in (in_python(), nullcontext(), nullcontext()):
            torch.manual_seed(3)
            with way:
                found.append([*results(inputs, options, trained), torch.rand(3)])
        assert not trained or [is_native(output) for output, *_ in found] == [False, True, True]
        assert all(torch.equal(x, y) and torch.equal(x, z) for x, y, z in zip(*found, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("name", CACHES)
def test_on_a_cache_it_gives_pythons_bits(on_a_gpu, name):
    scene = Scene(**CACHES[name])
    found = scene.call(), scene.call()
    assert "run" not in python_calls(scene.call)
    scene.check_results({"output": found[0]})
    with in_python():
        assert all(torch.equal(scene.call(), x) for x in found)


@pytest.mark.gpu
@pytest.mark.parametrize("home", ["cpu", "cuda"])
@pytest.mark.parametrize(("kind", "numbers"), [(masks.KeyLengths, [90]), (masks.Packed, [0, 9, 200])])
def test_lengths_and_offsets_are_read_at_each_call_and_saved_as_python_saves_them(on_a_gpu, kind, numbers, home):
    inputs, given = leaves(*operands(1, 4, 200, 200, 64, HALF)), torch.tensor(numbers, device=home)

    def attend(*inputs, mask=kind(given)):  # noqa: B008
        return snugattn.attention(*inputs, mask=mask, dropout=0.1)

    def gradients(output, **options):
        return torch.autograd.grad(output, inputs, torch.ones_like(output), retain_graph=True, **options)

    torch.manual_seed(3)
    with in_python():
        expected = gradients(checkpointed := checkpoint(attend, *inputs, use_reentrant=False))
    assert all(map(torch.equal, gradients(checkpointed), expected))  # which C++ recomputes
    torch.manual_seed(3)
    assert is_native(output := attend(*inputs))
    given[-1] = 50
    assert all(map(torch.equal, gradients(output), expected))
    assert all(map(torch.equal, gradients(output, create_graph=True), expected))
    assert not gradients(attend(*inputs))[1][:, :, 50:].any()


@pytest.mark.gpu
@pytest.mark.parametrize("way", [in_python, nullcontext], ids=["Python", "C++"])
@pytest.mark.parametrize("length", [198, 1030])
def test_a_constant_masks_lists_serve_later_layers_streams_and_graphs(on_a_gpu, way, length):
    inputs, mask, captured_first = operands(2, 4, length, length, 64, HALF), *map(constant_mask, [length] * 2)

    def run(mask):
        return [x.detach() for x in results(inputs, {"mask": mask}, True)]

    with way():
        expected, graph = run(mask.clone()), torch.cuda.CUDAGraph()
        found = [run(mask), run(mask)]
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            found.append(run(mask))
        with torch.cuda.graph(graph):
            found += run(mask), run(captured_first)
        found.append(run(captured_first))  # before any replay has made what the capture prepared
        graph.replay()
    torch.testing.assert_close(found, found[:1] * len(found), atol=0, rtol=0)
    torch.testing.assert_close(found[0], expected, atol=2e-3, rtol=2e-3)  # a short call under the copy has no lists


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION], ids=str)
def test_it_casts_and_copies_for_the_drop_in_function_as_python_does(on_a_gpu, kernel):
    inputs, bias = [x.contiguous() for x in operands(2, 4, 70, 77, 64)], torch.randn(2, 1, 1, 77).expand(-1, 4, 70, -1)
    with torch.autocast("cuda"), sdpa_kernel([kernel, SDPBackend.MATH]):
        with in_python():
            expected = results(inputs, {"attn_mask": bias}, True, sdpa)
        found = results(inputs, {"attn_mask": bias}, True, sdpa)
    assert all(map(torch.equal, found, expected))
    assert [x.stride() for x in found] == [x.stride() for x in expected]


@pytest.mark.gpu
def test_a_program_gets_it_unasked_and_ends_cleanly(on_a_gpu):
    code = """
    import threading, torch, snugattn
    x = torch.randn(2, 4, 70, 64, device="cuda", dtype=torch.half, requires_grad=True)
    snugattn.attention(x, x, x)
    for thread in threading.enumerate():
        if "native" in thread.name:
            thread.join()
    output = snugattn.attention(x, x, x)
    output.sum().backward(retain_graph=True)
    print(output.grad_fn.name())
    """
    assert "snugattn::Attention" in run_code(code, SNUGATTN_NATIVE=1)
    assert "snugattn::Attention" not in run_code(code, SNUGATTN_NATIVE=0)
