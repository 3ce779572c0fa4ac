"""The commands and their flags. Each imports what it runs only when it is chosen, to keep help quick."""

import codecs
import logging
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from handrail.app.settings import Settings
from handrail.cli import summary
from handrail.core.errors import HandrailError
from handrail.core.requests import Media, Modality
from handrail.core.specs import Weights

commands = typer.Typer(
    help="Serve Hugging Face handlers, Triton Python models and generative checkpoints.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_TARGET_HELP = "A folder, .py file or Hub id that holds a handler, Triton models or a checkpoint."
_WeightsFlag = Annotated[
    Weights, typer.Option(help="How the engine holds weights: exact keeps the checkpoint's values.")
]
_EnvFlag = Annotated[
    list[str] | None, typer.Option(metavar="KEY=VALUE", help="Set a variable in the workers. Repeatable.")
]
_AliasFlag = Annotated[
    list[str] | None,
    typer.Option(metavar="HUB_ID=FOLDER", help="Load a hard-coded Hub id from a folder. Repeatable."),
]


@commands.command()
def serve(
    targets: Annotated[list[str], typer.Argument(metavar="[NAME=]TARGET...", help=_TARGET_HELP)],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The HTTP port; 0 takes a free one.")] = 8000,
    weights: _WeightsFlag = Weights.AUTO,
    env: _EnvFlag = None,
    alias: _AliasFlag = None,
) -> None:
    """Serve models over HTTP."""
    from handrail.app.serve import serve

    settings = Settings(tuple(targets), weights, _pairs("--env", env), _pairs("--alias", alias))
    serve(settings, host, port, on_loading=summary.show_loading, on_ready=summary.show_ready)


@commands.command()
def run(
    target: Annotated[str, typer.Argument(metavar="TARGET", help=_TARGET_HELP)],
    prompt: Annotated[str | None, typer.Option(help="What to ask.")] = None,
    image: Annotated[list[Path] | None, typer.Option(help="A picture to ask about. Repeatable.")] = None,
    video: Annotated[list[Path] | None, typer.Option(help="A clip to ask about. Repeatable.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help="The longest answer, in tokens.")] = None,
    data: Annotated[
        str | None, typer.Option(metavar="JSON|@FILE", help="A whole request body, in place of the above.")
    ] = None,
    weights: _WeightsFlag = Weights.AUTO,
    env: _EnvFlag = None,
    alias: _AliasFlag = None,
) -> None:
    """Answer one request, with no port."""
    from handrail.app.run import Question, run

    request: Question | bytes
    if data is not None:
        if prompt is not None or image or video or max_new_tokens:
            raise HandrailError("--data is the whole request; leave out the flags that build one.")
        request = _body(data)
    elif prompt is not None:
        images, videos = _media(Modality.IMAGE, image), _media(Modality.VIDEO, video)
        request = Question(_text(prompt), images, videos, max_new_tokens)
    else:
        raise HandrailError("Say what to send, with --prompt or --data.")
    settings = Settings((target,), weights, _pairs("--env", env), _pairs("--alias", alias))
    run(settings, request, _write, summary.show_models)
    _write("\n")


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    try:
        commands()
    except HandrailError as error:
        sys.exit(f"error: {error.message}")


def _pairs(flag: str, values: list[str] | None) -> dict[str, str]:
    pairs = {}
    for text in values or ():
        key, equals, value = text.partition("=")
        if not (key and equals):
            raise HandrailError(f"{flag} takes a name, '=' and a value, and '{text}' is not that.")
        pairs[key] = value
    return pairs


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


def _body(data: str) -> bytes:
    if not data.startswith("@"):
        return data.encode(errors="surrogateescape")
    body = _read(Path(data[1:]))
    if body.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as PowerShell writes files
        with suppress(UnicodeError):
            return body.decode("utf-16").encode()
    return body


def _media(modality: Modality, files: list[Path] | None) -> tuple[Media, ...]:
    return tuple(Media(modality, _read(file)) for file in files or ())


def _read(file: Path) -> bytes:
    try:
        return Path(os.path.expanduser(file)).read_bytes()  # noqa: PTH111 (pathlib raises on ~nobody)
    except OSError as error:
        raise HandrailError(f"Cannot read '{file}': {error.strerror}.") from error
