"""`handrail run`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from handrail.app.settings import Settings
from handrail.cli import summary
from handrail.cli.access_flags import KEY_VARIABLE
from handrail.cli.bodies import read_body, read_file
from handrail.cli.choices import read_choices
from handrail.cli.flags import TARGET_HELP, Given, read_flags
from handrail.core.errors import HandrailError
from handrail.core.requests import Media, Modality


def run(
    context: typer.Context,
    target: Annotated[str, typer.Argument(metavar="TARGET", help=TARGET_HELP)],
    prompt: Annotated[str | None, typer.Option(help="What to ask.")] = None,
    image: Annotated[list[Path] | None, typer.Option(help="A picture to ask about. Repeatable.")] = None,
    video: Annotated[list[Path] | None, typer.Option(help="A clip to ask about. Repeatable.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help="The longest answer, in tokens.")] = None,
    data: Annotated[
        str | None, typer.Option(metavar="JSON|@FILE", help="A whole request body, in place of the above.")
    ] = None,
) -> None:
    """Answer one request, with no port."""
    from handrail.app.run import Question, run

    os.environ.pop(KEY_VARIABLE, None)  # the worker would inherit it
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
    run(_settings(target, read_flags(context)), request, _write, summary.show_models)
    _write("\n")


def _settings(target: str, flags: Given) -> Settings:
    choices = read_choices([target], flags)
    if len(choices.file.entries) != 1 or choices.shared["--model-repository"]:
        raise HandrailError(
            f"`run` takes a file with one [[models]] and no model-repository, and '{target}' is not one; "
            "serve it, or give one model's TARGET."
        )
    return choices.only_for("run").settings()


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
