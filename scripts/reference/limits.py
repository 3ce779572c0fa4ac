"""The fixed limits, each read from the constant that enforces it."""

from handrail.core import backlog, capacity, custom_metrics, limits
from handrail.engine.adapters.options import MAX_RANK
from handrail.protocols import forms as uploads
from handrail.protocols.generation import sampling
from handrail.protocols.grpc import infer, stream, wire
from handrail.protocols.kserve import regions
from handrail.protocols.openai.responses.store import MAX_STORED_BYTES
from handrail.server import connections, grpc_connection, grpc_gate
from handrail.server.http import parsing
from handrail.supervisor import adapters
from handrail.worker.runtimes.generate import chats, tokens
from handrail.worker.runtimes.generate.replies import grammars
from handrail.worker.runtimes.handler import forms
from handrail.worker.runtimes.pipeline import text_tasks
from scripts.reference.markdown import table


def _size(count: int) -> str:
    power = (count.bit_length() - 1) // 10
    unit = ("bytes", "KiB", "MiB", "GiB")[power]
    return f"{count / 1024**power:g} {unit}"


def request_limits() -> str:
    return "\n\n".join(table((title, "Limit"), rows.items()) for title, rows in _request_tables().items())


def _request_tables() -> dict[str, dict[str, str]]:
    generation = {
        "`n` or `best_of`": f"{limits.MAX_CHOICES}",
        "prompts times `n`, or instances": f"{limits.MAX_GENERATIONS}",
        "a prompt or chat": f"{limits.MAX_PROMPT_CHARACTERS:,} characters, "
        f"{limits.MAX_PROMPT_IDS:,} token ids, {limits.MAX_MESSAGES:,} messages",
        "rendering the chat template": f"{chats.RENDER_TIMEOUT_S:g} s, "
        f"{chats.MAX_RENDERED_CHARACTERS:,} characters",
        "text that is tokenised": "the context times the longest token, "
        f"at least {tokens._ALWAYS_READ_CHARACTERS:,} characters",
        "tokens from `/tokenize`": f"{limits.MAX_TOKENIZED:,}, or the context if that is longer",
        "`top_logprobs` or `top_n_tokens`": f"{limits.MAX_TOP_TOKENS}",
        "`stop`": f"{limits.MAX_STOP_STRINGS} strings of {sampling.MAX_STOP_CHARACTERS:,} characters",
        "`stop_token_ids`": f"{sampling.MAX_STOP_TOKENS:,}",
        "`logit_bias`": f"{limits.MAX_BIASED_TOKENS:,} tokens",
        "`tools`": f"{limits.MAX_TOOLS}",
        "nesting in schemas, tools or `chat_template_kwargs`": f"{limits.MAX_DOCUMENT_DEPTH} levels",
        "a grammar's schemas": f"{grammars.MAX_SCHEMA_VALUES:,} values; `$ref` depths that add up to "
        f"{grammars.MAX_REFERENCE_DEPTH:,}",
        "a scored prompt on the fallback": f"{limits.MAX_FALLBACK_PROMPT_LOGITS:,} logits",
        "an adapter's rank": f"{MAX_RANK:,}",
        "a model's adapters, when loading by request": f"{adapters._MAX_LOADED_AT_RUN_TIME}",
        "all stored responses": _size(MAX_STORED_BYTES),
    }
    media = {
        "one file": _size(limits.MAX_MEDIA_BYTES),
        "a URL": f"{limits.MAX_URL_CHARACTERS:,} characters, {limits.MAX_REDIRECTS} redirects",
        "downloading an image": f"{_size(limits.MAX_FETCHED_IMAGE_BYTES)}, "
        f"{limits.FETCH_IMAGE_TIMEOUT_S:g} s",
        "downloading video or audio": f"{limits.FETCH_VIDEO_TIMEOUT_S:g} s",
        "all of a request's downloads": f"{_size(limits.MAX_FETCHED_BYTES)}, {limits.FETCH_TIMEOUT_S:g} s",
        "aspect ratio": f"{limits.MAX_ASPECT_RATIO}",
        "frames in a video": f"{limits.DEFAULT_LIMITS.max_video_packets:,} "
        "(or more with `--max-clip-seconds`)",
        "a video's sampled frames, as RGB": _size(limits.MAX_SAMPLED_BYTES),
        "a request's images and frames, as RGB": f"{_size(limits.MAX_DECODED_BYTES)} on fused layers, "
        f"otherwise {_size(limits.MAX_FALLBACK_PIXEL_BYTES)} (or more with `--max-pixels`)",
        "decoding one file": f"{limits.DECODE_TIMEOUT_S:g} s, {limits.MAX_DECODER_THREADS} threads, "
        f"{_size(limits.MAX_DECODER_MEMORY_BYTES)} (or more with `--max-pixels`)",
        "files that a worker decodes at once": f"{limits.MAX_DECODERS}",
    }
    others = {
        "a JSON body, apart from its tensors": f"{limits.MAX_JSON_NODES:,} strings, keys, lists and objects; "
        f"{limits.MAX_JSON_VALUES:,} values",
        "a JSON string that is not all ASCII": f"{limits.MAX_PROMPT_CHARACTERS:,} characters",
        "a form": f"{forms.MAX_FIELDS:,} fields; at `/v1/audio`, {uploads._MAX_FIELDS} "
        f"of {_size(uploads._MAX_FIELD_BYTES)} each",
        "an API key's shared memory": f"{regions.MAX_REGIONS} regions",
        "a pipeline's input": f"{limits.MAX_PIPELINE_TEXTS:,} texts, "
        f"{limits.MAX_PIPELINE_CHARACTERS:,} characters, {limits.MAX_PIPELINE_QUESTIONS} questions",
        "a pipeline's windows over long texts": f"{limits.MAX_PIPELINE_WINDOWS:,}",
        "a text that does not fill a pipeline's context": f"{limits.MAX_SPARSE_CHARACTERS:,} characters, "
        "or more with a long context",
        "a text's masks times `top_k`": f"{limits.MAX_PIPELINE_FILLINGS:,}",
        "texts for `feature-extraction`": f"{text_tasks._MAX_TOKEN_VECTOR_TEXTS}",
        "tokens that a pipeline generates": f"{limits.MAX_PIPELINE_TOKENS:,}",
        "a KServe request's id, names and parameters": f"{limits.MAX_LABEL_CHARACTERS:,} characters",
        "a `classification` output": f"{limits.MAX_CLASSES:,} classes",
        "a gRPC request, apart from its data": f"{_size(wire._MAX_STRUCTURE_BYTES)}; {infer._MAX_ENTRIES:,} "
        "inputs and outputs",
        "Triton models' own metrics": f"{custom_metrics.MAX_SERIES:,} series",
    }
    return {"Generation": generation, "Media": media, "Other": others}


def connection_limits() -> str:
    times = connections.ClientTimeouts()
    shared = f"times `--max-body-size`, at least {_size(capacity.MIN_SHARED_BYTES)}"
    rows = [
        ("HTTP headers", _size(parsing.MAX_HEAD_BYTES), "431"),
        ("chunks in a body", f"{parsing.MAX_BODY_CHUNKS:,}", "413"),
        ("pipelined requests", f"{parsing.MAX_PIPELINED}", "The connection is closed."),
        (
            f"sending the headers, or {_size(times.progress_bytes)} of a body",
            f"{times.stall_s:g} s",
            "408 or `DEADLINE_EXCEEDED`",
        ),
        ("not reading an answer", f"{times.stall_s:g} s", "The connection is closed."),
        ("an idle connection", f"{times.idle_s:g} s", "It is closed."),
        (
            "open connections",
            f"{connections.MAX_CONNECTIONS:,}, or three quarters of the limit on open files",
            "The longest idle is closed.",
        ),
        (
            "all open requests' bodies",
            f"{capacity.MAX_OPEN_BODIES} {shared}",
            f"A body of over {_size(capacity.SMALL_BYTES)} is refused, as by a full queue.",
        ),
        (
            "all unread answers",
            f"{capacity.MAX_UNREAD_ANSWERS} {shared}",
            "Stalled clients are disconnected.",
        ),
        (
            "a stream's unread responses",
            f"{_size(backlog.MAX_UNREAD_BYTES)}; {_size(backlog.MAX_BACKLOG_BYTES)} for all of a model's",
            "The stream ends with an error.",
        ),
        (
            "a gRPC message",
            f"{_size(wire.MAX_MESSAGE_BYTES + 1)}, or `--max-body-size` for a request",
            "`RESOURCE_EXHAUSTED`",
        ),
        (
            "a silent gRPC connection",
            f"a ping after {times.stall_s:g} s, and as long to answer",
            "It is closed.",
        ),
        ("gRPC metadata", _size(grpc_gate._MAX_METADATA_BYTES), "`RESOURCE_EXHAUSTED`"),
        ("calls on a gRPC connection", f"{grpc_connection.MAX_CALLS:,}", "The client waits."),
        (
            "open requests on a gRPC stream",
            f"{stream.MAX_OPEN_REQUESTS:,}, or {_size(stream.MAX_HELD_BYTES)}",
            "The server stops reading.",
        ),
    ]
    return table(("What", "Limit", "Beyond it"), rows)
