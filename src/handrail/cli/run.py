"""`handrail run`."""

import json
import os
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from handrail.cli import summary
from handrail.cli.flags import TARGET_HELP, Texts, WholeNumber, read_flags, with_flags
from handrail.cli.help import SectionOption, Subcommand
from handrail.cli.status import showing_progress
from handrail.core.errors import HandrailError
from handrail.core.model import Catalog, ModelKind
from handrail.core.requests import Media, Modality
from handrail.inputs.files import read_body, read_file
from handrail.settings.declarations import SettingValues
from handrail.settings.declarations.server import KEY_VARIABLE
from handrail.settings.options import Settings
from handrail.settings.setting import RUN
from handrail.settings.sources import read_sources

if TYPE_CHECKING:
    from handrail.app.run import PromptRequest

EXAMPLES = """
    handrail run HuggingFaceTB/SmolLM2-135M-Instruct --prompt "Name a river."
    handrail run ./checkpoint --video clip.mp4 --prompt "What happens?"
    handrail run ./my-handler --data '{"inputs": "Hello"}'
    handrail run ./models/echo --data @request.json
    handrail run ./model --input clips/ --prompt "Who?" --output out.jsonl
"""

_option = partial(click.option, cls=SectionOption, section="The request")
_batch = partial(_option, section="Many requests")
_files = partial(_option, type=Path, multiple=True, metavar="FILE")


@click.command(cls=Subcommand, epilog=EXAMPLES)
@click.argument("target", metavar="TARGET", help=TARGET_HELP)
@_option("--prompt", metavar="TEXT", help="What to ask.")
@_files("--image", help="A picture to ask about. Repeatable.")
@_files("--video", help="A clip to ask about. Repeatable.")
@_option("--max-new-tokens", type=WholeNumber(1), metavar="N", help="The longest answer, in tokens.")
@_option("--json", "as_json", is_flag=True, help="Print the answer to --prompt as JSON.")
@_option("--data", metavar="JSON|@FILE", help="A whole request body, in place of the above.")
@_batch(
    "--input", "inputs", metavar="FOLDER|GLOB|FILE.jsonl", help="Files to ask about, or a body on each line."
)
@_batch(
    "--output", type=Path, metavar="FILE.jsonl", help="Gets a line for each. A second run goes on from it."
)
@_batch(
    "--concurrency", type=WholeNumber(1), metavar="N", help="Open at once: 16 files or 64 lines by default."
)
@with_flags(RUN)
def run(
    target: str,
    prompt: str | None,
    image: tuple[Path, ...],
    video: tuple[Path, ...],
    max_new_tokens: int | None,
    as_json: bool,
    data: str | None,
    inputs: str | None,
    output: Path | None,
    concurrency: int | None,
    **flags: Texts,
) -> None:
    """Answer one request, or a folder of them, with no port."""
    from handrail.app.run import PromptRequest

    os.environ.pop(KEY_VARIABLE, None)  # the worker would inherit it
    if inputs is not None:
        from handrail.app.batch.job import BatchJob
        from handrail.cli.batch import answer_inputs

        if data is not None or image or video:
            raise HandrailError("--input gives the requests; leave out --data, --image and --video.")
        given = {"prompt": prompt and _text(prompt), "max_new_tokens": max_new_tokens}
        options = {name: value for name, value in given.items() if value is not None}
        job = BatchJob(inputs, output and Path(os.path.expanduser(output)), options, concurrency)  # noqa: PTH111
        answer_inputs(_settings(target, read_flags(flags)), job, _write_bytes)
        return
    if output or concurrency:
        raise HandrailError("--output and --concurrency go with --input.")
    request: PromptRequest | bytes
    if data is not None:
        if prompt is not None or image or video or max_new_tokens:
            raise HandrailError("--data is the whole request; leave out the flags that build one.")
        if as_json:
            raise HandrailError(
                "--json goes with --prompt; the answer to --data is already the model's own JSON."
            )
        request = read_body(data)
    elif prompt is not None:
        images, videos = _media(Modality.IMAGE, image), _media(Modality.VIDEO, video)
        request = PromptRequest(_text(prompt), images, videos, max_new_tokens)
    else:
        raise HandrailError("Say what to send, with --prompt, --data or --input.")
    _answer(_settings(target, read_flags(flags)), request, as_json=as_json)


def _answer(settings: Settings, request: "PromptRequest | bytes", *, as_json: bool) -> None:
    from handrail.app.run import run

    held: list[str] | None = None  # a checkpoint's text, until it is whole; a handler answers in JSON anyway

    def on_ready(catalog: Catalog) -> None:
        nonlocal held
        end_progress()
        summary.show_models(catalog)
        if as_json and catalog.first().info.kind is ModelKind.ENGINE:
            held = []

    with showing_progress() as end_progress:
        run(settings, request, lambda text: _write(text) if held is None else held.append(text), on_ready)
    _write("\n" if held is None else json.dumps({"generated_text": "".join(held)}) + "\n")


def _settings(target: str, given: SettingValues) -> Settings:
    sources = read_sources([target], given)
    if len(sources.file.entries) != 1 or sources.shared["--model-repository"]:
        raise HandrailError(
            f"`run` takes a file with one [[models]] and no model-repository, and '{target}' is not one; "
            "serve it, or give one model's TARGET."
        )
    return sources.only_for(RUN).settings()


def _write(text: str) -> None:
    """In UTF-8 whatever the locale: JSON requires it, and a model's answer may hold any character."""
    _write_bytes(text.encode(errors="backslashreplace"))


def _write_bytes(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def _text(prompt: str) -> str:
    """Python keeps the bytes that the locale cannot read as surrogates, which no tokenizer takes."""
    try:
        return prompt.encode(errors="surrogateescape").decode()
    except UnicodeError as error:
        raise HandrailError("--prompt is not valid UTF-8.") from error


def _media(modality: Modality, files: tuple[Path, ...]) -> tuple[Media, ...]:
    return tuple(Media(modality, read_file(file)) for file in files)
