"""The accuracy rule, and the reference that it compares with.

Against float64, the L2 error of a result may be twice that of plain PyTorch operations in the same dtype, plus
FLOOR x eps x the norm of the same formula taken on absolute values. Where the plain operations are not finite, only
the floor applies. For an int8 call, the plain operations round each query and each smoothed key to int8.
"""

import math
from dataclasses import dataclass, field

import torch

# The most that an honest result was seen to need is 0.52, in float64, where the plain operations are the reference.
FLOOR = 0.75
# Tangents' formulas cancel once more, so that floor would hide real faults. The most seen to be needed is 0.07.
LOWER_FLOORS = dict.fromkeys(("t_output", "t_query", "t_key", "t_value"), 0.15)


def _leading_bits(rows):
    """Each row on a grid of its own, so coarse that the dot product of two such rows is exact in float64."""
    grid = torch.exp2(rows.norm(dim=-1, keepdim=True).log2().ceil() - 25)
    return ((rows / grid).round() * grid).nan_to_num(0, 0, 0)


def rounded_once(left, right):
    """left @ right in float64, less the error of its sums, which on a GPU can be thrice that of the result on trial."""
    plain, left, right = left @ right, left.detach(), right.detach()
    left_high, right_high = _leading_bits(left), _leading_bits(right.mT).mT
    rest = left_high @ (right - right_high) + (left - left_high) @ right
    return plain + (left_high @ right_high + rest - plain.detach()).nan_to_num(0, 0, 0)


def _in_int8(rows):
    step = rows.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
    return (rows / step).round() * step


def int8_matmul(query, keys_as_columns):
    rows, keys = query.float(), keys_as_columns.mT.float()
    mean = keys.mean(2, keepdim=True)
    return (_in_int8(rows) @ _in_int8(keys - mean).mT + rows @ mean.mT).to(query.dtype)


@dataclass
class Definition:
    """One call, spelt out with dense tensors."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    d_output: torch.Tensor
    visible: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    scale: float | None = None
    d_lse: torch.Tensor | None = None
    dropout_factors: torch.Tensor | None = None
    softcap: float | None = None
    penalties: torch.Tensor | None = None  # ALiBi's, which are subtracted from the scores
    sinks: torch.Tensor | None = None
    tangents: dict = field(default_factory=dict)  # of some of the inputs, by name
    precision: str | None = None
    score: object = None  # a `Formula` of functions.py

    def __post_init__(self):
        if self.scale is None:
            self.scale = 1 / math.sqrt(max(self.query.shape[-1], 1))

    def _per_query_head(self, tensor):
        return tensor.repeat_interleave(self.query.shape[1] // tensor.shape[1], 1)

    def _capped(self, query, key, matmul=torch.matmul):
        scores = matmul(query, self._per_query_head(key).mT) * self.scale
        return scores if self.softcap is None else self.softcap * torch.tanh(scores / self.softcap)

    def _softmax(self, query, key, bias, sinks, matmul=torch.matmul, learnt=None):
        scores = self._capped(query, key, matmul)
        if self.score is not None:
            scores = self.score.dense(scores.shape, scores, learnt)
        if self.penalties is not None:
            scores = scores - self.penalties.to(torch.promote_types(scores.dtype, torch.float32))
        if bias is not None:
            scores = scores + bias
        if self.visible is not None:
            scores = scores.masked_fill(~self.visible, -math.inf)
        keys = scores.shape[3]
        if sinks is not None:
            scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(*scores.shape[:3], 1)], 3)
        blind = (scores == -math.inf).all(-1, keepdim=True)
        scores = scores.masked_fill(blind, 0)
        weights = scores.softmax(-1).masked_fill(blind, 0).to(query.dtype)
        return weights[..., :keys], weights[..., keys:], scores.logsumexp(-1).masked_fill(blind[..., 0], -math.inf)

    def evaluate(self, dtype=None, matmul=torch.matmul):
        """The output, the log-sum-exp and every gradient, by autograd. Without a dtype, each input keeps its own.

        If there are tangents, so has each of those, under its name with a leading t_. `matmul` is for Q @ K.T.
        """
        given = {"query": self.query, "key": self.key, "value": self.value, "bias": self.bias, "sinks": self.sinks}
        given |= self.score.learnt if self.score else {}
        leaves = {name: x.detach().to(dtype or x.dtype).requires_grad_() for name, x in given.items() if x is not None}
        weights, _, lse = self._softmax(
            leaves["query"], leaves["key"], leaves.get("bias"), leaves.get("sinks"), matmul, leaves
        )
        if self.dropout_factors is not None:
            weights = weights * self.dropout_factors.to(weights.dtype)
        output = weights @ self._per_query_head(leaves["value"])
        used = [output] + ([] if self.d_lse is None else [lse])
        incoming = [dy.detach().to(y.dtype).requires_grad_() for y, dy in zip(used, (self.d_output, self.d_lse))]  # noqa: B905
        gradients = torch.autograd.grad(
            used, [*leaves.values()], incoming, create_graph=bool(self.tangents), materialize_grads=True
        )
        found = {"output": output, "lse": lse, **dict(zip(leaves, gradients, strict=True))}
        if self.tangents:  # the gradients along the tangents, differentiated by everything
            along = sum((found[name] * tangent.to(found[name].dtype)).sum() for name, tangent in self.tangents.items())
            second = torch.autograd.grad(along, [*leaves.values(), *incoming], materialize_grads=True)
            found |= dict(zip((f"t_{name}" for name in (*leaves, "output", "lse")), second))  # noqa: B905
        return {name: result.detach() for name, result in found.items()}

    def magnitudes(self):
        """The same formulas on absolute values: what rounding errors are proportional to."""
        q, k, v, d_out = (x.detach().double() for x in (self.query, self.key, self.value, self.d_output))
        bias, sinks = (None if x is None else x.detach().double() for x in (self.bias, self.sinks))
        weights, sink_weights, lse = self._softmax(q, k, bias, sinks)
        factors = 1 if self.dropout_factors is None else self.dropout_factors
        q, k, v, d_out = q.abs(), self._per_query_head(k).abs(), self._per_query_head(v).abs(), d_out.abs()
        d_weights = d_out @ v.mT * factors
        offset = (weights * d_weights).sum(-1) + (0 if self.d_lse is None else self.d_lse.abs())
        d_scores = weights * (d_weights + offset[..., None])

        def per_key_head(tensor):
            return tensor.unflatten(1, (self.key.shape[1], -1)).sum(2)

        d_products, of_learnt = d_scores, {}
        if self.score is not None:
            scores = self._capped(self.query.detach().double(), self.key.detach().double())
            d_products, of_learnt = self.score.magnitudes(scores, d_scores)
        found = of_learnt | {
            "output": weights * factors @ v,
            "lse": (weights * (q @ k.mT)).sum(-1) * abs(self.scale) + lse.abs().nan_to_num(posinf=0),
            "query": d_products @ k * abs(self.scale),
            "key": per_key_head(d_products.mT @ q) * abs(self.scale),
            "value": per_key_head((weights * factors).mT @ d_out),
            "bias": None if bias is None else d_scores.sum_to_size(bias.shape),
            "sinks": (sink_weights * offset[..., None]).sum((0, 2, 3)),
        }
        if not self.tangents:
            return found
        moved = {name: x.double().abs() for name, x in self.tangents.items()}
        t_q = moved.get("query", 0 * q)
        t_k, t_v = (self._per_query_head(moved[n]) if n in moved else 0 * x for n, x in (("key", k), ("value", v)))
        t_products = (t_q @ k.mT + q @ t_k.mT) * abs(self.scale)
        t_scores, t_sinks = t_products + moved.get("bias", 0), moved["sinks"].view(-1, 1, 1) if "sinks" in moved else 0
        t_lse = (weights * t_scores).sum(-1, keepdim=True) + (sink_weights * t_sinks).sum(-1, keepdim=True)
        t_weights, t_d_weights = weights * (t_scores + t_lse), d_out @ t_v.mT * factors
        t_offset = (t_weights * d_weights + weights * t_d_weights).sum(-1, keepdim=True)
        t_d_scores = t_weights * (d_weights + offset[..., None]) + weights * (t_d_weights + t_offset)
        t_d_products = t_d_scores + (0 if self.softcap is None else d_scores * t_products * 2 / self.softcap)
        return found | {
            "t_output": t_weights * factors @ v + weights * factors @ t_v,
            "t_lse": t_lse[..., 0],
            "t_query": (t_d_products @ k + d_scores @ t_k) * abs(self.scale),
            "t_key": per_key_head(t_d_products.mT @ q + d_scores.mT @ t_q) * abs(self.scale),
            "t_value": per_key_head((t_weights * factors).mT @ d_out),
            "t_bias": None if bias is None else t_d_scores.sum_to_size(bias.shape),
            "t_sinks": (sink_weights * ((t_sinks + t_lse) * offset[..., None] + t_offset)).sum((0, 2, 3)),
        }


def assert_accurate(definition, results, estimate_float64=False):
    """Holds each of the results, named as `Definition.evaluate` names them, to the rule.

    In float64 the plain operations are the reference, so their error reads 0, and only the floor applies. That is
    stricter than the rule, and too strict for long sums. With `estimate_float64` the reference's scores are summed
    without error, which shows that part of theirs. The rest is estimated from their error in float32.
    """
    estimates = estimate_float64 and definition.query.dtype == torch.float64
    exact = definition.evaluate(torch.float64, rounded_once if estimates else torch.matmul)
    magnitudes = definition.magnitudes()
    plain = definition.evaluate(matmul=int8_matmul if definition.precision == "int8" else torch.matmul)
    narrower = definition.evaluate(torch.float32) if estimates else None
    for name, result in results.items():
        assert result.shape == exact[name].shape, name
        # The log-sum-exp of a row with no visible key is -inf, which must be matched exactly.
        finite = exact[name].isfinite()
        assert torch.equal(result[~finite].double(), exact[name][~finite]), name
        error, plain_error = (float((x.detach().double() - exact[name])[finite].norm()) for x in (result, plain[name]))
        if narrower is not None:  # 2^-29 is the ratio of the two epsilons
            plain_error = max(plain_error, float((narrower[name].double() - exact[name])[finite].norm()) * 2.0**-29)
        eps = max(torch.finfo(result.dtype).eps, torch.finfo(definition.query.dtype).eps)
        floor = LOWER_FLOORS.get(name, FLOOR) * eps * float(magnitudes[name].norm())
        allowed = floor + (2 * plain_error if math.isfinite(plain_error) else 0)
        assert error <= allowed, f"{name}: error {error:.3g}, but {allowed:.3g} is allowed (plain: {plain_error:.3g})"
