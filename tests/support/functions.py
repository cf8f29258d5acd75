"""Random score and mask functions, as the text of an expression. The reference calls them on whole grids of indices."""

import re
from dataclasses import dataclass, field

import torch

from .draws import sometimes
from .patterns import Pattern

SIDE = 37  # of every captured tensor's axes. Indices are taken modulo it, less some, so that they may be negative


def grid(shape):
    return [torch.arange(size).view([-1 if axis == own else 1 for axis in range(4)]) for own, size in enumerate(shape)]


@dataclass
class Formula:
    """An expression in s (the score), b, h, i and j, and in the named tensors."""

    text: str
    constants: dict = field(default_factory=dict, repr=False)
    learnt: dict = field(default_factory=dict, repr=False)

    def function(self, learnt=None):
        """A mask function, or with the learnt tensors a score function."""
        names = {"torch": torch, "F": torch.nn.functional, **self.constants, **(learnt or {})}
        return eval(f"lambda {'' if learnt is None else 's, '}b, h, i, j: {self.text}", names)

    def dense(self, shape, scores=None, learnt=None):
        if scores is None:
            return torch.as_tensor(self.function()(*grid(shape))).expand(shape)
        wide = torch.promote_types(scores.dtype, torch.float32)
        learnt = learnt or {name: x.detach().to(wide) for name, x in self.learnt.items()}
        return self.function({name: learnt[name] for name in self.learnt})(scores, *grid(shape)) + 0 * scores

    def magnitudes(self, scores, d_scores):
        """Those of the old scores' gradient and of each learnt tensor's, given that of the new scores'."""
        reads = []

        class Watched:
            def __init__(self, name, tensor):
                self.name, self.leaf = name, tensor.detach().double().requires_grad_()

            def __getitem__(self, index):
                gathered = self.leaf[index].expand(scores.shape)
                reads.append((self, gathered, gathered.detach().requires_grad_()))
                return reads[-1][2]

        own, tensors = scores.requires_grad_(), {name: Watched(name, x) for name, x in self.learnt.items()}
        result = self.function(tensors)(own, *grid(scores.shape)) + 0 * own
        slope, *slopes = torch.autograd.grad(result.sum(), [own, *[read[2] for read in reads]], materialize_grads=True)
        found = {name: torch.zeros_like(x.leaf) for name, x in tensors.items()}
        for (tensor, gathered, _), own_slope in zip(reads, slopes, strict=True):
            found[tensor.name] += torch.autograd.grad(gathered, tensor.leaf, d_scores * own_slope.abs().nan_to_num())[0]
        return d_scores * slope.abs().nan_to_num(), found


# In each template I is an integer, X an index, C a condition, R a real number, and N and D small positive integers.
# N is another in each call, so that calls which share their kernels differ in it. D is compiled in.
_INTEGERS = (
    *("(I + I)", "(I - I)", "(i - j)", "(j - i + N)", "(I * N)", "(I // D)", "(I % D)", "I.abs()", "(-I)", "(I ^ I)"),
    *("I.clamp(-N, N)", "torch.minimum(I, I)", "torch.where(C, I, I)", "(I >> 2)", "numbers[X]", "small[X, X].long()"),
)
_CONDITIONS = (
    *("(I < I)", "(I <= N)", "(I >= I)", "(I == I)", "(I != I)", "(i + N > j)", "((I).abs() <= N)"),
    *(
        "(C & C)",
        "(C | C)",
        "(C & C)",
        "(C | C)",
        "(~C)",
        "(C ^ C)",
        "flags[X]",
        "(numbers[i % 37] == numbers[j % 37])",
    ),
)
_REALS = (
    *(
        "(R + R)",
        "(R - R)",
        "(R * torch.tanh(R))",
        "(R / (1 + R.square()))",
        "(R * 0.75)",
        "(1.5 * torch.tanh(R / 1.5))",
    ),
    *("torch.sigmoid(R)", "torch.sin(R)", "torch.exp(-R.square())", "torch.log1p(R.square())", "(1 + R**2).sqrt()"),
    *("F.softplus(R)", "F.silu(R)", "F.gelu(R)", "torch.where(C, R, R)", "(R + (I % D) / 8)"),
    *("(R + table[X, X])", "(R + row[(i - j) % 37])", "(R * row[X])", "(R + table[h, (j - i).clamp(-30, 30)])"),
)
_LEAVES = {
    "I": ("i", "j", "i", "j", "b", "h"),
    "C": ("(j <= i)", "(j < N)", "(i - j < N)", "(i >= N)", "(h != b)"),
    "R": ("s", "s", "s", "(s * gain[()])", "row[j % 37]"),
}


def _expression(draws, symbol, depth):
    if symbol in "ND":
        return str(draws.call.randint(1, 90) if symbol == "N" else draws.kind.choice([2, 3, 7, 16, 48, 64, 128]))
    if symbol == "X":
        return f"{_expression(draws, 'I', depth)} % {SIDE} - {draws.kind.choice([0, 20])}"
    choices = {"I": _INTEGERS, "C": _CONDITIONS, "R": _REALS}[symbol] if depth > 0 else _LEAVES[symbol]
    template = draws.kind.choice(choices)
    return re.sub(r"\b[IXCRND]\b", lambda x: _expression(draws, x[0], depth - draws.kind.randint(1, 2)), template)


def _used(text, tensors):
    return {name: x for name, x in tensors.items() if re.search(rf"\b{name}\[", text)}


def _constants():
    numbers, small = torch.randint(0, 4, (SIDE,)), torch.randint(-9, 9, (SIDE, SIDE), dtype=torch.int8).mT
    return {"numbers": numbers, "small": small, "flags": torch.rand(2 * SIDE)[::2] < 0.7}


def random_rule(draws, depth=3):
    text = _expression(draws, "C", depth)
    return Formula(text, _used(text, _constants()))


def random_score(draws, dtype, depth=3):
    text, dtype = _expression(draws, "R", depth), draws.kind.choice([dtype, torch.promote_types(dtype, torch.float32)])
    learnt = {"table": torch.randn(SIDE * 2, SIDE * 2).to(dtype).mT, "row": torch.randn(SIDE).to(dtype)}
    return Formula(text, _used(text, _constants()), _used(text, learnt | {"gain": torch.tensor(0.8, dtype=dtype)}))


def with_random_functions(draws, options, dtype):
    """The options of `Site.check`, with a mask function, a score function or both."""
    pattern, has_rule = options.get("mask") or Pattern(), not sometimes(draws.kind, 3)
    pattern.formulas = [random_rule(draws)] * has_rule
    has_score = not has_rule or sometimes(draws.kind)
    return options | {"mask": pattern} | ({"score": random_score(draws, dtype)} if has_score else {})
