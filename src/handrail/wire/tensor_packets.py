"""Flat outlines for the frames that carry tensors, which the general codec would walk record by record.

Importing this module adds them, and both ends of a worker's sockets do so.
"""

from collections.abc import Iterable
from typing import Any

from handrail.core.events import Reply, TensorResult
from handrail.core.records import Buffer
from handrail.core.requests import TensorRequest
from handrail.core.tensors import Tensor
from handrail.wire.codec import CorruptPacketError, add_shortcut
from handrail.wire.frames import Batch, BatchTaken

_BATCH, _REPLY, _TAKEN = "tensor batch", "tensor reply", "taken"
_BATCH_TAKEN = BatchTaken()


def _flatten_batch(batch: Batch, buffers: list[Buffer]) -> list[Any] | None:
    entries = []
    for call_id, one in batch.requests.items():
        if type(one) is not TensorRequest:
            buffers.clear()
            return None
        inputs = _flatten_tensors(one.inputs, buffers)
        entries.append((call_id, inputs, one.output_names, one.request_id, one.parameters, one.takes_stream))
    return [_BATCH, batch.is_early, entries, batch.scope]


def _restore_batch(node: list[Any], unread: list[memoryview]) -> Batch:
    requests: dict[int, Any] = {}
    for call_id, inputs, output_names, request_id, parameters, takes_stream in node[2]:
        tensors = _restore_tensors(inputs, unread)
        requests[call_id] = TensorRequest(tensors, tuple(output_names), request_id, parameters, takes_stream)
    return Batch(requests, node[1], node[3])


def _flatten_reply(reply: Reply, buffers: list[Buffer]) -> list[Any] | None:
    if type(result := reply.content) is not TensorResult:
        return None
    outputs = _flatten_tensors(result.outputs, buffers)
    return [_REPLY, reply.call_id, reply.final, outputs, result.parameters, result.is_last]


def _restore_reply(node: list[Any], unread: list[memoryview]) -> Reply:
    _, call_id, final, outputs, parameters, is_last = node
    return Reply(call_id, TensorResult(_restore_tensors(outputs, unread), parameters, is_last), final)


def _flatten_tensors(tensors: Iterable[Tensor], buffers: list[Buffer]) -> list[Any]:
    entries = []
    for tensor in tensors:
        buffers.append(tensor.data)
        entries.append((tensor.name, tensor.datatype, tensor.shape, len(tensor.data)))
    return entries


def _restore_tensors(entries: list[Any], unread: list[memoryview]) -> tuple[Tensor, ...]:
    tensors, rest = [], unread[0]
    for name, datatype, shape, size in entries:
        if not 0 <= size <= len(rest):
            raise CorruptPacketError
        tensors.append(Tensor(name, datatype, tuple(shape), rest[:size]))
        rest = rest[size:]
    unread[0] = rest
    return tuple(tensors)


add_shortcut(Batch, _BATCH, _flatten_batch, _restore_batch)
add_shortcut(BatchTaken, _TAKEN, lambda *_: [_TAKEN], lambda *_: _BATCH_TAKEN)
add_shortcut(Reply, _REPLY, _flatten_reply, _restore_reply)
