"""Moves work from a traced graph's instructions into its products, which saves passes over the rows.

A BERT layer is left with four products, its attention and two norms.
"""

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import torch

from handrail.engine.encoders.program import ProductStage
from handrail.engine.models.lowering.graph import GraphNode, Instructions, Operation, RowGraph
from handrail.engine.models.lowering.program import find_needed
from handrail.engine.ops.interface import Activation, LayerNorm, Prologue

_ACTIVATIONS = {Operation.EXACT_GELU: Activation.GELU, Operation.TANH_GELU: Activation.GELU_TANH}


def fuse(graph: RowGraph, result: int) -> None:
    for change in (_join_products, _drop_copies, _take_prologues, _take_residuals):
        graph.nodes = find_needed(graph.nodes, result)
        change(graph, result)


def _join_products(graph: RowGraph, result: int) -> None:
    """Those over the same rows become one, as for queries, keys and values."""
    whole = {result, *(one for node in graph.nodes if callable(node.work) for one in node.sources)}
    siblings = defaultdict(list)
    for node in graph.nodes:
        if isinstance(node.work, ProductStage) and node.result not in whole:
            siblings[node.sources[0]].append((node, node.work))
    moves, joined = {}, {}
    for group in siblings.values():
        (first, _), joint, width = group[0], len(graph.widths), 0
        for node, _ in group:
            moves[node.result], width = (joint, width), width + graph.widths[node.result]
        graph.widths.append(width)
        weights = tuple(weight for _, one in group for weight in one.weights)
        product = ProductStage(weights, torch.cat([one.bias for _, one in group]))
        joined[first] = replace(first, result=joint, work=product)
    graph.nodes = [_redirect(joined.get(node, node), moves) for node in graph.nodes]


def _drop_copies(graph: RowGraph, result: int) -> None:
    moves = {
        node.result: (node.sources[0], 0)
        for node in graph.nodes
        if _find_operation(graph, node) is Operation.COPY and node.result != result
    }
    graph.nodes = [_redirect(node, moves) for node in graph.nodes]


def _take_prologues(graph: RowGraph, result: int) -> None:
    makers, readers = {node.result: node for node in graph.nodes}, _count_readers(graph, result)
    for at, node in enumerate(graph.nodes):
        if isinstance(node.work, ProductStage) and readers[node.sources[0]] == 1:
            maker = makers[node.sources[0]]
            if prologue := _as_prologue(graph, maker):
                graph.nodes[at] = replace(
                    node, sources=maker.sources, work=replace(node.work, prologue=prologue)
                )


def _take_residuals(graph: RowGraph, result: int) -> None:
    products = {node.result: node for node in graph.nodes if isinstance(node.work, ProductStage)}
    readers = _count_readers(graph, result)
    for at, node in enumerate(graph.nodes):
        if _find_operation(graph, node, 2) is Operation.ADD:
            earlier, later = node.sources
            for own, other in ((later, earlier), (earlier, later)):
                if own in products and readers[own] == 1:
                    graph.nodes[at] = replace(
                        node, sources=[*products[own].sources, other], work=products[own].work
                    )
                    break


def _as_prologue(graph: RowGraph, node: GraphNode) -> Prologue:
    operation, work = _find_operation(graph, node), node.work
    if operation is Operation.NORMALISE and isinstance(work, Instructions) and len(work.operands) == 1:
        constants = torch.from_numpy(graph.constants[int(work.operands[0, 2, 0] >> 32)])
        weight, bias, epsilon = constants.split_with_sizes([graph.widths[node.result]] * 2 + [1])
        return LayerNorm(weight, bias, float(epsilon))
    return None if operation is None else _ACTIVATIONS.get(operation)


def _find_operation(graph: RowGraph, node: GraphNode, source_count: int = 1) -> Operation | None:
    """If it is applied to so many whole values, and each number stays in its place."""
    if not isinstance(node.work, Instructions) or len(node.sources) != source_count:
        return None
    operands = node.work.operands[:, : source_count + 1]  # [runs, target and sources, column and count]
    values, places = operands[..., 0] >> 32, operands & 0xFFFFFFFF
    is_whole = all(graph.widths[one] == graph.widths[node.result] for one in node.sources)
    is_steady = (values == values[0]).all() and sorted(values[0, 1:]) == list(node.sources)
    return node.work.operation if is_whole and is_steady and (places == places[:, :1]).all() else None


def _redirect(node: GraphNode, moves: dict[int, tuple[int, int]]) -> GraphNode:
    """moves: for a value, the one that holds its numbers, and where."""
    if moves.keys().isdisjoint(node.sources):
        return node
    sources = [moves.get(one, (one,))[0] for one in node.sources]
    if not isinstance(node.work, Instructions):
        return replace(node, sources=sources)
    operands = node.work.operands.copy()
    for old in moves.keys() & set(node.sources):
        new, offset = moves[old]
        operands[..., 0] += np.where(node.work.operands[..., 0] >> 32 == old, (new - old << 32) + offset, 0)
    return replace(node, sources=sorted(set(sources)), work=node.work._replace(operands=operands))


def _count_readers(graph: RowGraph, result: int) -> Counter[int]:
    return Counter([result, *(one for node in graph.nodes for one in node.sources)])
