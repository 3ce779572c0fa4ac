"""Speculative decoding against the same engine without it, on real text. Both must write the same tokens."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pydoc_data.topics import topics

from benchmarks.peers.models import TEXT_MODELS, checkpoint
from benchmarks.peers.processes import Drivers
from benchmarks.peers.rows import OURS, Group, Inputs, Lineup, Reading, Row, Side, SideError

PLAIN = "Handrail with --draft none"
TEXT_TOKENS, NEW_TOKENS = 500, 128
SUBJECTS = ("a lighthouse keeper", "why leaves turn red", "how to plan a first marathon")


@dataclass(frozen=True, slots=True)
class Work:
    key: str
    title: str
    required: float | None
    request: str | None = None  # about a text; without one, the model writes freely
    draft_size: str | None = None  # of a draft model


WORKS = (
    Work("quote", "quoting a text", 1.8, "Repeat the text above word for word."),
    Work("edit", "editing a text", 1.8, "Write the text above again, with 'section' in place of 'block'."),
    Work("write", "free writing", 0.97),
    Work("draft135m", "free writing, drafted by 135M", None, draft_size="135m"),
    Work("draft360m", "free writing, drafted by 360M", None, draft_size="360m"),
)


def groups() -> Iterator[Group]:
    for size in TEXT_MODELS:
        for weights in ("auto", "int8"):
            works = {
                Row(
                    f"{one.key}-{size}-{weights}",
                    f"{one.title}, {size.upper()}, {weights}",
                    "tokens/s",
                    one.required,
                ): one
                for one in WORKS
                if one.draft_size is None or (size, weights) == ("360m", "auto")
            }
            yield Group(list(works), partial(_open, TEXT_MODELS[size], weights, works))


def _open(
    model: str, weights: str, works: dict[Row, Work], inputs: Inputs, stack: ExitStack
) -> Callable[[Row], Lineup]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder := checkpoint(model))
    ask = partial(Drivers(inputs.peers, stack).ask, OURS, "generate", model=folder, weights=weights)
    text = tokenizer.decode(tokenizer.encode(topics["execmodel"])[:TEXT_TOKENS])
    first_seen: dict[str, list[int]] = {}

    def measure(work: Work, draft: str, seed: int) -> Reading:
        free = [f"Write a few paragraphs about {subject}." for subject in SUBJECTS]
        tokens, seconds = 0, 0.0
        for request in [f"{text}\n\n{work.request}"] if work.request else free:
            chat = [{"role": "user", "content": request}]
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
            length = TEXT_TOKENS if work.request else NEW_TOKENS
            answer = ask(prompts=[prompt], new_tokens=length, draft=draft, end_token=tokenizer.eos_token_id)
            [reply], [times] = answer["tokens"], answer["times"]
            if reply != first_seen.setdefault(request, reply):
                raise SideError("its reply is not the other side's")
            tokens, seconds = tokens + len(reply) - 1, seconds + times[-1] - times[0]
        return Reading(tokens / seconds, f"{tokens} tokens: {tokenizer.decode(reply[:24])!r}")

    def line_up(row: Row) -> Lineup:
        work = works[row]
        draft = str(checkpoint(TEXT_MODELS[work.draft_size])) if work.draft_size else "lookup"
        sides = {OURS: draft, PLAIN: "none"}
        return Lineup([Side(name, "", partial(measure, work, own)) for name, own in sides.items()])

    return line_up
