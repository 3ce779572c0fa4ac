"""llama.cpp through its C interface, with the batches that llama-batched-bench makes."""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any

import llama_cpp as llama  # type: ignore[import-not-found]
import numpy

from benchmarks.peers.drivers.jobs import THREADS, Streams, random_frame, serve, time_tower

BATCH_TOKENS = 2048


@cache
def load(model: str) -> Any:
    if not (loaded := llama.llama_model_load_from_file(model.encode(), llama.llama_model_default_params())):
        raise RuntimeError(f"llama.cpp could not load {model}.")
    return loaded


@cache
def open_context(model: str, flash_attention: bool, streams: int, tokens: int) -> Any:
    options = llama.llama_context_default_params()
    options.n_seq_max, options.n_ctx, options.n_batch = streams, streams * tokens, BATCH_TOKENS
    options.n_threads = options.n_threads_batch = THREADS
    options.flash_attn_type = int(flash_attention)
    return llama.llama_init_from_model(load(model), options)


def step(
    context: Any,
    batch: Any,
    pieces: Sequence[Sequence[int]],
    position: int,
    words: int,
    keeps_all: bool = False,
) -> dict[int, int]:
    """Give each stream its piece, and choose its next token."""
    row, last_rows = 0, []
    for stream, piece in enumerate(pieces):
        for offset, token in enumerate(piece):
            batch.token[row], batch.pos[row] = token, position + offset
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, stream
            batch.logits[row] = keeps_all or offset == len(piece) - 1
            row += 1
        last_rows.append(row - 1)
    batch.n_tokens = row
    if status := llama.llama_decode(context, batch):
        raise RuntimeError(f"llama_decode returned {status}.")
    logits = (numpy.ctypeslib.as_array(llama.llama_get_logits_ith(context, at), [words]) for at in last_rows)
    return {stream: int(scores.argmax()) for stream, scores in enumerate(logits)}


def generate(model: str, flash_attention: bool, prompts: list[list[int]], new_tokens: int) -> dict[str, Any]:
    """The prompts are equally long."""
    capacity = BATCH_TOKENS + 256 if len(prompts) == 1 else 256
    context = open_context(model, flash_attention, len(prompts), capacity)
    llama.llama_memory_clear(llama.llama_get_memory(context), False)
    words = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(load(model)))
    batch = llama.llama_batch_init(BATCH_TOKENS, 0, 1)
    streams, pieces, position = Streams(len(prompts)), prompts, 0
    for _ in range(new_tokens):
        streams.record(chosen := step(context, batch, pieces, position, words))
        position += len(pieces[0])
        pieces = [[token] for token in chosen.values()]
    llama.llama_batch_free(batch)
    return streams.answer()


def score(model: str, tokens: list[int], file: str) -> dict[str, Any]:
    """Saves the logits of every token."""
    context = open_context(model, False, 1, BATCH_TOKENS)
    words = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(load(model)))
    batch = llama.llama_batch_init(BATCH_TOKENS, 0, 1)
    step(context, batch, [tokens], 0, words, keeps_all=True)
    numpy.save(file, numpy.ctypeslib.as_array(llama.llama_get_logits(context), [len(tokens), words]))
    llama.llama_batch_free(batch)
    return {"bytes": llama.llama_model_size(load(model))}


@cache
def load_tower(model: str, tower: str, flash_attention: bool) -> Any:
    from llama_cpp import mtmd_cpp as mtmd

    options = mtmd.mtmd_context_params_default()
    options.use_gpu, options.n_threads, options.flash_attn_type = False, THREADS, int(flash_attention)
    return mtmd.mtmd_init_from_file(tower.encode(), load(model), options)


def see(model: str, tower: str, flash_attention: bool, seed: int, side: int) -> dict[str, Any]:
    from llama_cpp import mtmd_cpp as mtmd

    context, frame = load_tower(model, tower, flash_attention), random_frame(seed, side)
    bitmap = mtmd.mtmd_bitmap_init(side, side, frame.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8)))
    marker = mtmd.mtmd_default_marker()
    text, chunks = mtmd.mtmd_input_text(text=marker, text_len=len(marker)), mtmd.mtmd_input_chunks_init()
    if mtmd.mtmd_tokenize(context, chunks, ctypes.byref(text), (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap), 1):
        raise RuntimeError("llama.cpp could not read the frame.")
    pieces = (mtmd.mtmd_input_chunks_get(chunks, at) for at in range(mtmd.mtmd_input_chunks_size(chunks)))
    # It cuts a picture into tiles; the last of them is the whole picture, as a video's frame is.
    *_, whole = (one for one in pieces if mtmd.mtmd_input_chunk_get_type(one))
    size = mtmd.mtmd_input_chunk_get_n_tokens(whole) * llama.llama_model_n_embd(load(model))

    def encode() -> Any:
        if mtmd.mtmd_encode_chunk(context, whole):
            raise RuntimeError("llama.cpp could not encode the frame.")
        return numpy.ctypeslib.as_array(mtmd.mtmd_get_output_embd(context), [size])

    return time_tower(encode)


if __name__ == "__main__":
    llama.llama_backend_init()
    serve(f"from llama-cpp-python {llama.__version__}, built from source", generate, score, see)
