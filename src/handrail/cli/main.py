"""The commands and their flags. Each imports what it runs only when it is chosen, to keep help quick."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from handrail.app.settings import CodeOptions, Settings
from handrail.cli import access_flags, bench, check, flags, limit_flags, summary, triton_settings
from handrail.cli.bodies import read_body, read_file
from handrail.cli.logs import start_logging
from handrail.cli.triton_flags import TritonFlags, WithTritonFlags
from handrail.core.errors import HandrailError
from handrail.core.limits import QueueLimits
from handrail.core.requests import Media, Modality
from handrail.core.specs import Weights

_QUEUE = QueueLimits()

commands = typer.Typer(
    help="Serve Hugging Face handlers, Triton Python models and generative checkpoints.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@commands.command(cls=WithTritonFlags)
def serve(
    context: typer.Context,
    targets: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME=]TARGET...", help=flags.TARGET_HELP)
    ] = None,
    host: flags.Host = None,
    port: flags.Port = None,
    weights: flags.WeightsFlag = Weights.AUTO,
    device: flags.Device = "auto",
    task: flags.Task = None,
    cache_memory: flags.CacheMemory = None,
    media_host: flags.MediaHost = None,
    media_root: flags.MediaRoot = None,
    env: flags.Env = None,
    alias: flags.Alias = None,
    lora: flags.Lora = None,
    allow_lora_changes: flags.AllowLoraChanges = False,
    python: flags.Python = None,
    compat: flags.Compat = False,
    workers: flags.Workers = 1,
    shared_tmp: flags.SharedTmp = False,
    reload: flags.Reload = False,
    accelerate: flags.Accelerate = False,
    overlap: flags.Overlap = False,
    timeout: flags.Timeout = _QUEUE.timeout_s,
    max_queue: flags.MaxQueue = _QUEUE.max_waiting,
    api_key: access_flags.ApiKey = None,
    tls_cert: access_flags.TlsCert = None,
    tls_key: access_flags.TlsKey = None,
    cors_origin: access_flags.CorsOrigin = None,
    allowed_host: access_flags.AllowedHost = None,
    access_log: access_flags.AccessLog = False,
    trust_remote_code: flags.TrustRemoteCode = False,
    max_body_size: limit_flags.MaxBodySize = None,
    max_json_depth: limit_flags.MaxJsonDepth = None,
    max_pixels: limit_flags.MaxPixels = None,
    max_frames: limit_flags.MaxFrames = None,
    max_clip_seconds: limit_flags.MaxClipSeconds = None,
    max_media_items: limit_flags.MaxMediaItems = None,
    max_total_tokens: limit_flags.MaxTotalTokens = None,
    max_schema_size: limit_flags.MaxSchemaSize = None,
) -> None:
    """Serve models. With no TARGET or repository, HF_MODEL_DIR or HF_MODEL_ID names one."""
    from handrail.app.serve import serve

    triton = TritonFlags(context)
    access = access_flags.access_options(api_key, tls_cert, tls_key, cors_origin, allowed_host)
    listeners = replace(
        triton_settings.listeners(triton, host, port), access=access, logs_requests=access_log
    )
    limits = limit_flags.request_limits(
        max_body_size,
        max_json_depth,
        max_pixels,
        max_frames,
        max_clip_seconds,
        max_media_items,
        max_total_tokens,
        max_schema_size,
        http_max_input_size=triton.number("--http-max-input-size", least=1),
    )
    settings = Settings(
        tuple(targets or ()),
        flags.engine_options(weights, device, cache_memory, media_host, media_root),
        flags.environment(env, task, trust_remote_code),
        flags.pairs("--alias", alias),
        flags.pairs("--lora", lora),
        allow_lora_changes,
        CodeOptions(python, compat, workers, shared_tmp, reload, accelerate, overlap),
        triton_settings.triton_options(triton),
        QueueLimits(timeout, max_queue),
        limits,
    )
    if notice := triton_settings.loopback_notice(triton, host, listeners):
        summary.say(notice)
    serve(
        settings,
        listeners,
        on_loading=summary.show_loading,
        on_ready=summary.show_ready,
        on_listening=summary.say,
    )


@commands.command()
def run(
    target: Annotated[str, typer.Argument(metavar="TARGET", help=flags.TARGET_HELP)],
    prompt: Annotated[str | None, typer.Option(help="What to ask.")] = None,
    image: Annotated[list[Path] | None, typer.Option(help="A picture to ask about. Repeatable.")] = None,
    video: Annotated[list[Path] | None, typer.Option(help="A clip to ask about. Repeatable.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help="The longest answer, in tokens.")] = None,
    data: Annotated[
        str | None, typer.Option(metavar="JSON|@FILE", help="A whole request body, in place of the above.")
    ] = None,
    weights: flags.WeightsFlag = Weights.AUTO,
    device: flags.Device = "auto",
    task: flags.Task = None,
    cache_memory: flags.CacheMemory = None,
    media_host: flags.MediaHost = None,
    media_root: flags.MediaRoot = None,
    env: flags.Env = None,
    alias: flags.Alias = None,
    python: flags.Python = None,
    compat: flags.Compat = False,
    accelerate: flags.Accelerate = False,
    trust_remote_code: flags.TrustRemoteCode = False,
    max_body_size: limit_flags.MaxBodySize = None,
    max_json_depth: limit_flags.MaxJsonDepth = None,
    max_pixels: limit_flags.MaxPixels = None,
    max_frames: limit_flags.MaxFrames = None,
    max_clip_seconds: limit_flags.MaxClipSeconds = None,
    max_media_items: limit_flags.MaxMediaItems = None,
    max_total_tokens: limit_flags.MaxTotalTokens = None,
    max_schema_size: limit_flags.MaxSchemaSize = None,
) -> None:
    """Answer one request, with no port."""
    from handrail.app.run import Question, run

    request: Question | bytes
    if data is not None:
        if prompt is not None or image or video or max_new_tokens:
            raise HandrailError("--data is the whole request; leave out the flags that build one.")
        request = read_body(data)
    elif prompt is not None:
        images, videos = _media(Modality.IMAGE, image), _media(Modality.VIDEO, video)
        request = Question(_text(prompt), images, videos, max_new_tokens)
    else:
        raise HandrailError("Say what to send, with --prompt or --data.")
    engine = flags.engine_options(weights, device, cache_memory, media_host, media_root)
    limits = limit_flags.request_limits(
        max_body_size,
        max_json_depth,
        max_pixels,
        max_frames,
        max_clip_seconds,
        max_media_items,
        max_total_tokens,
        max_schema_size,
    )
    settings = Settings(
        (target,),
        engine,
        flags.environment(env, task, trust_remote_code),
        flags.pairs("--alias", alias),
        code=CodeOptions(python, compat, accelerate=accelerate),
        limits=limits,
    )
    run(settings, request, _write, summary.show_models)
    _write("\n")


commands.command()(check.check)
commands.command()(bench.bench)


def main() -> None:
    start_logging()
    try:
        commands()
    except HandrailError as error:
        sys.exit(f"error: {error.message}")


def _write(text: str) -> None:
    """In UTF-8 whatever the locale: JSON requires it, and a model's answer may hold any character."""
    sys.stdout.buffer.write(text.encode(errors="backslashreplace"))
    sys.stdout.buffer.flush()


def _text(prompt: str) -> str:
    """Python keeps the bytes that the locale cannot read as surrogates, which no tokenizer takes."""
    try:
        return prompt.encode(errors="surrogateescape").decode()
    except UnicodeError as error:
        raise HandrailError("--prompt is not valid UTF-8.") from error


def _media(modality: Modality, files: list[Path] | None) -> tuple[Media, ...]:
    return tuple(Media(modality, read_file(file)) for file in files or ())
