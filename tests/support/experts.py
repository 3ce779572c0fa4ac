"""Layers of experts, and what they should compute."""

import torch

from handrail.engine.ops.interface import Activation, LazyExperts


def lazy_experts(matrices, bias=None, name=""):
    """matrices: one for each expert; to be borrowed, a single tensor."""
    return LazyExperts(name, len(matrices), *matrices[0].shape, matrices.__getitem__, lambda: matrices, bias)


def random_experts(count, outputs, inputs, *, bias=True):
    matrices = torch.randn(count, outputs, inputs) / inputs**0.5
    return lazy_experts(matrices, torch.randn(count, outputs) if bias else None)


def random_routing(tokens, count, choices):
    """The second expert is never chosen, and the last most often."""
    scores = torch.rand(tokens, count)
    scores[:, 1], scores[:, -1] = -1, scores[:, -1] + 0.7
    return scores.topk(choices).indices, torch.rand(tokens, choices)


def norm_by_expert(rows, experts):
    return torch.nn.functional.normalize(rows) * (1 + experts[:, None])


def densely(ops, layer, rows, chosen, shares):
    """Every expert on every row, each as a plain linear layer. layer: the arguments of `Ops.experts`."""
    up, activation, down, norm = layer
    results = []
    for at in range(up.experts):
        first, second = (
            ops.linear(one.read(at), None if one.bias is None else one.bias[at], prologue)
            for one, prologue in (
                (up, None),
                (down, activation if isinstance(activation, Activation) else None),
            )
        )
        result = second(activation(first(rows)) if callable(activation) else first(rows))
        results.append(norm(result, torch.full_like(chosen[:, 0], at)) if norm else result)
    tokens = torch.arange(len(rows), device=rows.device)[:, None]
    return (torch.stack(results)[chosen, tokens] * shares[..., None]).sum(1)
