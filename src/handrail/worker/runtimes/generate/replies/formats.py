"""How each family writes calls to tools, and how its chat template gives that away.

Calls in JSON between two markers are read by `ToolCallParser`. The others have a response template for
transformers' parser, as few checkpoints come with their own.
"""

import json
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from handrail.worker.runtimes.generate.replies.reasoning import THINK_TAGS, ThinkingMarkers


@dataclass(frozen=True, slots=True, eq=False)
class ToolFormat:
    """A grammar always asks for arguments in JSON, though a model left to itself may write them otherwise."""

    opener: str  # without one, a call is the whole of a reply
    closer: str
    listed: bool = False  # one opener comes before a JSON list of calls
    arguments_key: str = "arguments"
    prelude: str = ""  # a token that may come before a call with no opener
    around_name: tuple[str, str] | None = None  # where the name is no part of the JSON
    thinking: ThinkingMarkers = THINK_TAGS
    response_template: dict[str, Any] | None = None
    endings: tuple[str, ...] = ()  # with a response template: what can finish a call from inside a string

    def call_head(self, name: str) -> str:
        """A call, up to its arguments."""
        return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '

    def spell(self, calls: list[tuple[str, Any]]) -> str:
        """As the model would have written these names and arguments."""
        if self is LFM2:
            texts = [f"{name}({', '.join(map(_keyword, given.items()))})" for name, given in calls]
        else:
            texts = [
                f"{self.call_head(name)}{json.dumps(given, ensure_ascii=False)}}}" for name, given in calls
            ]
        if self.listed:
            return f"{self.opener}[{', '.join(texts)}]{self.closer}"
        return "\n".join(f"{self.opener}\n{text}\n{self.closer}".strip() for text in texts)


def _keyword(argument: tuple[str, Any]) -> str:
    name, value = argument
    return f"{name}={value if isinstance(value, bool | None) else json.dumps(value, ensure_ascii=False)}"


def _response_template(
    start: str, thinking: tuple[str, str], calls: dict[str, Any], headers: str | None = None
) -> dict[str, Any]:
    """Regexes for what begins a reply, for what encloses its thinking, and for markup within its answer."""
    call = {"function": {"name": "{name}", "arguments": "{content}"}}
    fields = {
        "reasoning_content": {"open_pattern": thinking[0], "close": thinking[1]},
        "tool_calls": {"repeats": True, "content": "json", "transform": call, **calls},
        "content": {"close_pattern": headers} if headers else {},
    }
    return {"start_anchor_pattern": start, "fields": fields}


_CHATML = r"<\|im_start\|>assistant\n?", (r"\A\s*<think>", "</think>")
_HARMONY_START = r"(?:\A|<\|start\|>assistant)"

HERMES = ToolFormat("<tool_call>", "</tool_call>")
HERMES_LIST = ToolFormat("<tool_call>", "</tool_call>", listed=True)
MISTRAL = ToolFormat("[TOOL_CALLS]", "", listed=True)
LLAMA = ToolFormat("", "", arguments_key="parameters", prelude="<|python_tag|>")
GRANITE_3 = ToolFormat("<|tool_call|>", "", listed=True)
PHI_4_MINI = ToolFormat("<|tool_call|>", "<|/tool_call|>", listed=True)
QWEN_XML = ToolFormat(
    "<tool_call>",
    "</tool_call>",
    endings=("</parameter></function></tool_call>",),
    response_template=_response_template(
        *_CHATML,
        {
            "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
            "close_pattern": r"</function>\s*(?:</tool_call>|\Z)",
            "content": "xml-inline",
            # Any other white space is the value's own, such as the indentation of code.
            "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
        },
    ),
)
LFM2 = ToolFormat(
    "<|tool_call_start|>",
    "<|tool_call_end|>",
    listed=True,
    endings=('")]<|tool_call_end|>', "')]<|tool_call_end|>"),
    response_template=_response_template(
        *_CHATML,
        {
            "open": "<|tool_call_start|>",
            "close": "<|tool_call_end|>",
            "content": "python-call-list",
            "transform": {"function": {"name": "{name}", "arguments": "{arguments}"}},
            "transform_each": True,
        },
    ),
)
GEMMA_4 = ToolFormat(
    "<|tool_call>",
    "<tool_call|>",
    around_name=("call:", ""),
    thinking=ThinkingMarkers("<|channel>thought\n", "<channel|>"),
    endings=('<|"|>}<tool_call|>', '"}<tool_call|>'),
    response_template=_response_template(
        r"<\|turn>model\n|<tool_response\|>",
        (r"<\|channel>thought\n", "<channel|>"),
        {
            "open_pattern": r"<\|tool_call>call:(?P<name>[^\s{]+)",
            "close": "<tool_call|>",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        },
    ),
)
HARMONY = ToolFormat(
    "<|channel|>",
    "",  # <|call|> ends the reply
    around_name=("commentary to=functions.", " <|constrain|>json<|message|>"),
    thinking=ThinkingMarkers(
        "<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant", "<|channel|>final<|message|>"
    ),
    endings=('"}<|call|>',),
    response_template=_response_template(
        r"<\|start\|>assistant",
        (_HARMONY_START + r"<\|channel\|>analysis<\|message\|>", "<|end|>"),
        {
            # The recipient comes before or after the channel.
            "open_pattern": _HARMONY_START
            + r"(?:<\|channel\|>\w+)? to=functions\.(?P<name>[^\s<]+)[^\n]{0,80}?<\|message\|>",
            "close": "<|call|>",
        },
        headers=_HARMONY_START + r"<\|channel\|>(?:final|commentary)(?: ?<\|constrain\|>\w+)?<\|message\|>",
    ),
)

# The first format with all of its signs in a chat template is that template's.
_SIGNS: tuple[tuple[ToolFormat | None, tuple[str, ...]], ...] = (
    (HARMONY, ("<|start|>assistant", "<|channel|>final")),
    (GEMMA_4, ("<|tool_call>call:",)),
    (LFM2, ("<|tool_call_start|>",)),
    (LFM2, ("<|im_start|>", "List of tools: ")),
    (QWEN_XML, ("<tool_call>", "<function=")),
    # These put something else after the markers below.
    *((None, (sign,)) for sign in ("<function=", "<arg_key>", "[ARGS]")),
    (PHI_4_MINI, ("<|tool|>", "<|/tool|>")),
    (GRANITE_3, ("<|start_of_role|>", "<|tool_call|>")),
    (MISTRAL, ("[TOOL_CALLS]",)),
    (HERMES, ("<tool_call>", '"arguments"')),
    (LLAMA, ("<|start_header_id|>", '"parameters"')),
)


def template_of(templater: Any, *, has_tools: bool) -> str:
    """The source that transformers would choose, or "". A checkpoint may keep another for tools."""
    templates = getattr(templater, "chat_template", None) or ""
    if not isinstance(templates, dict):
        return str(templates)
    return str((has_tools and templates.get("tool_use")) or templates.get("default", ""))


@lru_cache
def format_of(template: str) -> ToolFormat | None:
    text = template.replace("\\n", "\n").replace('\\"', '"')
    found = next((form for form, signs in _SIGNS if all(sign in text for sign in signs)), None)
    return HERMES_LIST if found is HERMES and re.search(r"<tool_call>\s*\[", text) else found
