"""torch.export and ONNX."""

import io

import pytest
import torch
from torch import func
from torch.export import Dim

import snugattn
from snugattn import masks
from snugattn._core.problem import Inputs, Options
from snugattn._operators.call import SCHEMAS

from support.new_fields import add_field
from support.patterns import every_mask
from support.sites import leaves, operands, served
from support.versions import after_torch_2_6


class Layer(torch.nn.Module):
    def __init__(self, make_mask, **options):
        super().__init__()
        self.make_mask, self.options = make_mask, options

    def forward(self, query, key, value, tensors):
        return snugattn.attention(query, key, value, mask=self.make_mask(*tensors), **self.options)


def arguments(kind, length, device="cpu"):
    with torch.device(device):
        return (*operands(1, 4, length, length, 8, key_heads=2), every_mask()[kind][1](length))


def dynamic(example):
    length = Dim.DYNAMIC
    return (*[{2: length}] * 3, [{axis: length for axis, size in enumerate(x.shape) if size > 1} for x in example[3]])


@pytest.mark.parametrize("kind", every_mask())
@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_symbolic_length(device, kind, strict):
    layer, example = Layer(every_mask()[kind][0]), arguments(kind, 35, device)
    with served() as calls:
        program = torch.export.export(layer, example, dynamic_shapes=dynamic(example), strict=strict)
    assert not calls
    other = arguments(kind, 70, device)
    with served() as calls:
        torch.testing.assert_close(program.module()(*other), layer(*other))
    assert calls.total() == 2


def test_a_stored_program_has_every_derivative():
    layer, example, stored = Layer(masks.Causal), arguments("window", 9), io.BytesIO()
    torch.export.save(torch.export.export(layer, example), stored)
    stored.seek(0)

    def derivatives(module):
        def loss(query):
            return module(query, *example[1:]).square().sum()

        query = example[0]
        return torch.autograd.grad(loss(*(leaf := leaves(query))), leaf), func.jvp(func.grad(loss), (query,), (query,))

    torch.testing.assert_close(derivatives(torch.export.load(stored).module()), derivatives(layer))


def test_the_operators_keep_the_schemas_that_stored_programs_name():
    shared = (
        "Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? sinks, Tensor? alibi, Tensor? lengths, "
        "Tensor? packing, Tensor? seed, Tensor[] masks, float scale, float dropout, float? softcap, bool return_lse, "
        "SymInt[] band, SymInt[] blocks, bool[] needs, str? backend"
    )
    point = f"{shared}, Tensor output, Tensor statistics, Tensor[] tangents, bool[] moves"
    for name, released in (
        ("forward", f"({shared}) -> (Tensor, Tensor, Tensor)"),
        ("tangent", f"({point}) -> (Tensor, Tensor)"),
        ("backward", f"({point}, Tensor d_output, Tensor? d_lse) -> Tensor[]"),
    ):
        schema = getattr(torch.ops.snugattn, name).default._schema
        assert schema.is_backward_compatible_with(torch._C.parse_schema(f"snugattn::{name}{released}"))


def test_the_schemas_name_every_input_and_option_in_order():
    def arguments_of(name):
        return [argument.name for argument in getattr(torch.ops.snugattn, name).default._schema.arguments]

    for_functions = ["rule", "score", "integers", "floats", "learnt", "captured"]
    others = [field for field in (*Inputs._fields, *Options._fields) if field not in for_functions]
    assert len(others) + len(for_functions) == len(Inputs._fields) + len(Options._fields)
    for name in {name.removesuffix("_with_functions") for name in SCHEMAS}:
        arguments = arguments_of(name)
        assert [*arguments[: arguments.index("needs")], "precision"] == others
        assert (arguments[-1] == "precision") == (name == "forward")
        assert arguments_of(f"{name}_with_functions") == for_functions + arguments


@pytest.mark.parametrize("record", ["Inputs", "Options"])
def test_the_decomposition_refuses_a_field_that_it_does_not_know(monkeypatch, record):
    attend, inputs = func.functionalize(snugattn.attention), operands(1, 2, 3, 3, 4)
    add_field(monkeypatch, record, "novelty")
    with pytest.raises(ValueError, match="novelty is not supported under ONNX export"):
        attend(*inputs)


def assert_runs_as_standard_operators(model, layer, given):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    assert {node.domain for node in onnx.load_from_string(model).graph.node} == {""}
    session = runtime.InferenceSession(model, providers=["CPUExecutionProvider"])
    feeds = {slot.name: x.numpy() for slot, x in zip(session.get_inputs(), (*given[:3], *given[3]), strict=True)}
    torch.testing.assert_close([torch.from_numpy(x) for x in session.run(None, feeds)], list(layer(*given)))


@pytest.mark.parametrize("kind", every_mask())
@after_torch_2_6("does not say when its newer exporter is at work")
def test_onnx(kind):
    pytest.importorskip("onnxscript")
    options = {"softcap": 3.0, "alibi": torch.rand(4), "sinks": torch.randn(4), "bias": torch.randn(4, 1, 1)}
    layer = Layer(every_mask()[kind][0], return_lse=True, **options if kind == "offsets" else {}).eval()
    example = arguments(kind, 35)
    program = torch.onnx.export(layer, example, dynamic_shapes=dynamic(example), dynamo=True, verbose=False)
    assert_runs_as_standard_operators(program.model_proto.SerializeToString(), layer, arguments(kind, 70))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", every_mask())
def test_the_older_onnx_exporter(kind):
    pytest.importorskip("onnx")
    layer, example, stored = Layer(every_mask()[kind][0], return_lse=True), arguments(kind, 35), io.BytesIO()
    names = [f"input{number}" for number in range(3 + len(example[3]))]
    axes = {name: {2: "length"} for name in names[:3]}
    axes |= {
        name: {axis: f"{name} {axis}" for axis in range(x.ndim)} for name, x in zip(names[3:], example[3], strict=True)
    }
    torch.onnx.export(layer, example, stored, input_names=names, dynamic_axes=axes, dynamo=False)
    assert_runs_as_standard_operators(stored.getvalue(), layer, arguments(kind, 70))
