"""torch's operations in the instructions of a `RowGraph`. Each rule has the name and arguments of its own."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from handrail.engine.models.lowering.graph import ZERO, Cells, LoweringError, Operation, RowGraph, Term

_Axes = Sequence[int] | None


class TorchRules:
    def __init__(self, graph: RowGraph) -> None:
        self._map, self._reduce, self._normalise = graph.map, graph.reduce, graph.normalise

        def rule(operation: Operation) -> Callable[..., Cells]:
            return partial(graph.map, operation)

        self.mul = self.bitwise_and = rule(Operation.MULTIPLY)
        self.div, self.log, self.floor = map(rule, (Operation.DIVIDE, Operation.LOGARITHM, Operation.FLOOR))
        self.maximum = self.clamp_min = self.bitwise_or = rule(Operation.MAXIMUM)
        self.minimum = self.clamp_max = rule(Operation.MINIMUM)
        self.lt, self.eq = rule(Operation.IS_LESS), rule(Operation.IS_EQUAL)
        self.exp, self.sqrt = rule(Operation.EXPONENTIAL), rule(Operation.SQUARE_ROOT)
        self.sin, self.cos, self.tanh = rule(Operation.SINE), rule(Operation.COSINE), rule(Operation.TANH)
        self.sigmoid, self.silu = rule(Operation.SIGMOID), rule(Operation.SILU)

    def add(self, x: Term, y: Term, alpha: float = 1) -> Cells:
        return self._map(Operation.ADD, x, y if alpha == 1 else self.mul(y, alpha))

    def sub(self, x: Term, y: Term) -> Cells:
        return self._map(Operation.SUBTRACT, x, y)

    def rsub(self, x: Term, y: Term) -> Cells:
        return self.sub(y, x)

    def neg(self, x: Cells) -> Cells:
        return self.mul(x, -1)

    def addcmul(self, x: Term, y: Term, z: Term) -> Cells:
        return self.add(x, self.mul(y, z))

    def reciprocal(self, x: Cells) -> Cells:
        return self.div(1, x)

    def rsqrt(self, x: Cells) -> Cells:
        return self.div(1, self.sqrt(x))

    def pow(self, x: Cells, exponent: float) -> Cells:
        if exponent not in (-0.5, 2, 3):
            raise LoweringError(f"raises to the power {exponent}")
        if exponent == -0.5:
            return self.rsqrt(x)
        return self.mul(x, x if exponent == 2 else self.mul(x, x))

    def relu(self, x: Cells) -> Cells:
        return self.maximum(x, 0)

    def gelu(self, x: Cells, approximate: str = "none") -> Cells:
        return self._map(Operation.TANH_GELU if approximate == "tanh" else Operation.EXACT_GELU, x)

    def softplus(self, x: Cells, beta: float = 1, threshold: float = 20) -> Cells:
        if beta != 1 or threshold < 20:
            raise LoweringError("has a softplus of its own")
        return self._map(Operation.SOFTPLUS, x)

    def clamp(self, x: Cells, least: Term | None = None, most: Term | None = None) -> Cells:
        x = x if least is None else self.maximum(x, least)
        return x if most is None else self.minimum(x, most)

    def gt(self, x: Term, y: Term) -> Cells:
        return self.lt(y, x)

    def logical_not(self, x: Cells) -> Cells:
        return self.eq(x, 0)

    def bitwise_not(self, x: Cells) -> Cells:
        return self.logical_not(x)

    def where(self, condition: Cells, x: Term, y: Term) -> Cells:
        keep = partial(self._map, Operation.KEEP_IF)
        return self.add(keep(x, condition), keep(y, self.logical_not(condition)))

    def masked_fill(self, x: Term, mask: Cells, filler: Term) -> Cells:
        return self.where(mask, filler, x)

    def sum(self, x: Cells, axes: _Axes, keepdim: bool = False, dtype: object = None) -> Cells:
        """Like every rule, it may leave axes of size one in or out."""
        axes = axes or range(x.ndim)
        moved = np.moveaxis(x, axes, range(-len(axes), 0))
        totals = self._reduce(Operation.SUM, moved.reshape(*moved.shape[: -len(axes)], -1))
        return np.expand_dims(totals[..., 0], tuple(axes))

    def mean(self, x: Cells, axes: _Axes, keepdim: bool = False, dtype: object = None) -> Cells:
        totals = self.sum(x, axes)
        return self.div(totals, x.size // totals.size)

    def native_layer_norm(
        self, x: Cells, shape: Sequence[int], weight: Term | None, bias: Term | None, epsilon: float
    ) -> tuple[Cells, ...]:
        """The other two results are only for gradients."""
        vectors = x.reshape(*x.shape[: -len(shape)], -1)
        affine = [np.broadcast_to(one, shape).ravel() for one in (_or(weight, 1.0), _or(bias, 0.0))]
        if any(one.dtype == np.int64 for one in affine):
            raise LoweringError("computes the weights of a norm")
        unused = np.full(vectors.shape[:-1], ZERO)
        return self._normalise(vectors, np.concatenate([*affine, [epsilon]])), unused, unused

    def softmax(self, x: Cells, axis: int, half_to_float: bool) -> Cells:
        weights = self.exp(self.sub(x, self.topk(x, 1, axis)[0]))
        return self.div(weights, self.sum(weights, [axis]))

    def topk(
        self, x: Cells, count: int, axis: int = -1, largest: bool = True, is_sorted: bool = True
    ) -> tuple[Cells, Cells]:
        scores = (x if largest else self.neg(x)).swapaxes(axis, -1)
        places = self._reduce(Operation.FIND_LARGEST, scores, count).swapaxes(axis, -1)
        return self.gather(x, axis, places), places

    def gather(self, x: Cells, axis: int, places: Cells) -> Cells:
        x, places = x.swapaxes(axis, -1), places.swapaxes(axis, -1)
        return self._reduce(Operation.TAKE, x, places.shape[-1], places).swapaxes(axis, -1)

    def scatter(self, x: Term, axis: int, places: Cells, filler: Term) -> Cells:
        if isinstance(filler, np.ndarray) or axis % places.ndim != places.ndim - 1:
            raise LoweringError("scatters a tensor")
        hits = self.eq(places[..., None], np.arange(np.shape(x)[-1], dtype=np.float32))
        return self.where(self.sum(hits, [-2])[..., 0, :], filler, x)

    def bmm(self, x: Term, y: Term) -> Cells:
        """Rotary angles are such an outer product."""
        if np.shape(x)[-1] != 1:
            raise LoweringError("multiplies matrices in its own code")
        return self.mul(x, y)


def _or(term: Term | None, default: float) -> Term:
    return default if term is None else term
