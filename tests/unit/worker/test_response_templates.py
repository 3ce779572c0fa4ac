"""Replies that transformers' parser reads: by a family's response template, or by the checkpoint's own."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from handrail.core.errors import HandrailError
from handrail.core.events import FinishReason, MoreArguments, Reasoning, Text
from handrail.core.requests import GenerationRequest, Grammar, GrammarKind, Message, ToolCall, ToolChoice
from tests.support.templates import (
    FUNCTIONS,
    GEMMA_4,
    HARMONY,
    HERMES,
    LFM2,
    PHI_4_MINI,
    QWEN_XML,
    ChatModel,
    question,
    tools,
)

BOTH = [("weather", '{"city": "서울"}'), ("time", "{}")]
THOUGHT = "Is a < b?\n\nYes, it is."
XML_CALL = "<tool_call>\n<function=weather>\n<parameter=city>\n서울\n</parameter>\n</function>\n</tool_call>"
FINAL = "<|channel|>final<|message|>"
# For each family: its template, its thinking, what comes before an answer, and its calls.
FAMILIES = {
    "qwen": (
        QWEN_XML,
        f"<think>\n{THOUGHT}\n</think>\n\n",
        "",
        f"{XML_CALL}\n<tool_call>\n<function=time>\n</function>\n</tool_call>",
    ),
    "lfm2": (
        LFM2 + "{# </think> #}",
        f"<think>{THOUGHT}</think>\n\n",
        "",
        "<|tool_call_start|>[weather(city='서울'), time()]<|tool_call_end|>",
    ),
    "gemma": (
        GEMMA_4,
        f"<|channel>thought\n{THOUGHT}<channel|>",
        "",
        '<|tool_call>call:weather{city:<|"|>서울<|"|>}<tool_call|><|tool_call>call:time{}<tool_call|>',
    ),
    "gpt-oss": (
        HARMONY,
        f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant",
        FINAL,
        '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"서울"}<|call|>'
        "<|start|>assistant to=functions.time<|channel|>commentary json<|message|>{}",
    ),
}
each_family = pytest.mark.parametrize(
    ("template", "thinking", "head", "calls"), FAMILIES.values(), ids=FAMILIES
)


@pytest.fixture(scope="module", params=["spelled", "special"])
def model(request, smollm2_folder):
    return ChatModel(smollm2_folder, request.param)


def ask(**options):
    return question(separate_reasoning=True, **options)


@each_family
def test_thinking_an_answer_and_calls_stream_apart(model, template, thinking, head, calls):
    heard = model.chat(template, ask(tools=tools()), thinking + calls)
    assert (heard.reasoning, heard.text, heard.calls) == (THOUGHT, "", BOTH)
    for request in (ask(), ask(tools=tools())):
        heard = model.chat(
            template, request, f"{thinking}{head}It is [very] {{warm}}\n\n<today>.<|im_start|>"
        )
        assert (heard.reasoning, heard.text, heard.calls) == (THOUGHT, "It is [very] {warm}\n\n<today>.", [])
        assert min(len(heard.of(Reasoning)), len(heard.of(Text))) > 5
    assert model.chat(template, ask(tools=tools()), f"{head}No thought").text == "No thought"


@each_family
def test_stop_strings_see_the_answer(model, template, thinking, head, calls):
    for stop, text in [("Yes", "Oh "), ("s.<|im_end|>", "Oh Ye"), ("\n<|im_start|>A", "Oh Yes.")]:
        script = f"{thinking}{head}Oh Yes." + (stop if "start" in stop else "")
        heard = model.chat(template, ask(tools=tools(), stop=(stop,)), script)
        assert (heard.reasoning, heard.text, heard[-1].reason) == (THOUGHT, text, FinishReason.STOP_STRING)


@each_family
def test_a_call_that_is_unknown_is_text_and_one_that_is_cut_short_stays_unfinished(
    model, template, thinking, head, calls
):
    unknown = calls.replace("weather", "launch").replace("time", "land")
    heard = model.chat(template, ask(tools=tools()), unknown)
    assert (heard.calls, heard.text.replace("\n", "")) == ([], unknown.replace("\n", ""))
    cut = calls.partition("서울")[0] + "Par"
    heard = model.chat(template, ask(tools=tools()), thinking + cut)
    assert (heard.calls, heard.reasoning, heard.text) == ([("weather", '{"city": "Par')], THOUGHT, "")


def _write_qwen(values):
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in values.items()}
    body = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function=save>\n{body}</function>\n</tool_call>"


def _write_gemma(values):
    texts = {
        key: f'<|"|>{one}<|"|>' if isinstance(one, str) else json.dumps(one) for key, one in values.items()
    }
    return f"<|tool_call>call:save{{{','.join(f'{key}:{text}' for key, text in texts.items())}}}<tool_call|>"


def _write_lfm2(values):
    keywords = ", ".join(f"{key}={one!r}" for key, one in values.items())
    return f"<|tool_call_start|>[save({keywords})]<|tool_call_end|>"


WRITERS = {
    QWEN_XML: _write_qwen,
    GEMMA_4: _write_gemma,
    LFM2: _write_lfm2,
    HARMONY: lambda values: f"<|channel|>commentary to=functions.save<|message|>{json.dumps(values)}<|call|>",
}
KINDS = {"count": "integer", "is_a_new_file_on_disk": "boolean", "lines": "array", "text": "string"}
SAVE = tools(
    functions=[{"name": "save", "parameters": {"properties": {k: {"type": one} for k, one in KINDS.items()}}}]
)
FRAGMENTS = [*"\"'\\\n<>{}[]()7 é😀", "</param", "<|", "some more words", "\\u00"]


@pytest.mark.parametrize("template", WRITERS, ids=["qwen", "gemma", "lfm2", "gpt-oss"])
@settings(derandomize=True, database=None, deadline=None, max_examples=5)
@given(st.lists(st.sampled_from(FRAGMENTS), min_size=8, max_size=20), st.permutations(list(KINDS)))
def test_arguments_stream_as_they_are_written_and_add_up_to_the_call(model, template, fragments, order):
    text = "".join(fragments) + ", and a line that is long enough to be seen on its way"
    values = {"count": 2**53 - 1, "is_a_new_file_on_disk": False, "lines": [*range(100, 106)], "text": text}
    values = {key: values[key] for key in order}
    heard = model.chat(template, ask(tools=SAVE), WRITERS[template](values))
    assert (heard.calls, heard.text) == ([("save", json.dumps(values, ensure_ascii=False))], "")
    assert len(heard.of(MoreArguments)) > 5


@each_family
def test_thinking_is_closed_for_the_model_when_its_budget_is_spent(model, template, thinking, head, calls):
    endless = thinking.partition(THOUGHT)[0] + " so" * 30
    heard = model.chat(template, ask(tools=tools(), reasoning_budget=10), endless)
    assert 8 <= heard.reasoning.count("so") <= 10
    assert 10 < heard[-1].reasoning_tokens < 20


def test_the_reply_goes_on_after_a_malformed_call(model):
    broken = "<|tool_call>call:weather{city:Paris}<tool_call|>"
    heard = model.chat(
        GEMMA_4, ask(tools=tools()), f"See {broken} Sorry.<|tool_call>call:time{{}}<tool_call|>"
    )
    assert (heard.text, heard.calls) == (f"See {broken} Sorry.", BOTH[1:])


@each_family
def test_grammars_leave_room_for_the_familys_thinking(model, template, thinking, head, calls):
    digits = Grammar(GrammarKind.REGEX, r" \d{3} ")
    for offer in (None, tools()):
        heard = model.chat(template, ask(grammar=digits, tools=offer), f"{thinking}{head} 12345")
        assert (heard.reasoning, heard.text) == (THOUGHT, " 123 ")
    heard = model.chat(template, ask(tools=tools(ToolChoice.REQUIRED, only="weather")), f"{thinking}No.")
    assert (heard.reasoning, heard.text) == (THOUGHT, "")
    assert [(name, json.loads(text)["city"] in ("Iğdır", "서울")) for name, text in heard.calls] == [
        ("weather", True)
    ]
    assert model.chat(template, ask(tools=tools(parallel=False)), f"{thinking}{head}No.").text == "No."


@pytest.mark.parametrize(
    ("template", "script"),
    [
        (GEMMA_4, '<|tool_call>call:weather{"city": "서울"}<tool_call|><|tool_call>call:time{}<tool_call|>'),
        (HARMONY, FAMILIES["gpt-oss"][3]),
    ],
)
def test_a_grammar_allows_as_many_calls_as_the_request_and_the_family_do(model, template, script):
    strict = tools(functions=[FUNCTIONS[0] | {"strict": True}, FUNCTIONS[1]])
    assert model.chat(template, ask(tools=strict), script).calls == (
        BOTH if template == GEMMA_4 else BOTH[:1]
    )
    assert model.chat(template, ask(tools=tools(parallel=False)), script).calls == BOTH[:1]


def test_bare_arguments_take_the_types_of_their_schema(model):
    properties = {"code": {"type": "string"}, "id": {"type": "string"}, "count": {"type": "integer"}}
    properties["place"] = {"anyOf": [{"$ref": "#/$defs/place"}, {"type": "null"}]}
    offer = tools(
        functions=[
            {"name": "f", "parameters": {"properties": properties, "$defs": {"place": {"type": "object"}}}}
        ]
    )
    written = {"code": "  pass\n", "id": "7", "count": "7", "place": '{"x": 1}'}
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in written.items())
    heard = model.chat(QWEN_XML, ask(tools=offer), f"Wait.\n\n<tool_call>\n<function=f>\n{body}</function>")
    assert (heard.text, json.loads(heard.calls[0][1])) == ("Wait.", written | {"count": 7, "place": {"x": 1}})


def test_the_prompt_decides_where_a_reply_starts(model):
    heard = model.chat(QWEN_XML + "{{ '<think>\\n' }}", ask(tools=tools()), f"Hmm.\n</think>\n\n{XML_CALL}")
    assert (heard.reasoning, heard.text, heard.calls) == ("Hmm.", "", BOTH[:1])
    off = ask(template_arguments_json='{"enable_thinking": false}', grammar=Grammar(GrammarKind.REGEX, "a"))
    heard = model.chat(GEMMA_4, off, FAMILIES["gemma"][1])
    assert (heard.reasoning, heard.text) == ("", "a")
    with pytest.raises(HandrailError, match="does not read 'enable_thinking'"):
        model.chat(HARMONY, off, "")
    begun = GenerationRequest(
        (*question().prompt, Message("assistant", ("Mango,",))), separate_reasoning=True
    )
    assert model.chat(HARMONY, begun, " and fig").text == " and fig"
    assert model.chat(HARMONY, replace(begun, grammar=Grammar(GrammarKind.REGEX, " a")), "").text == " a"


def test_tools_and_earlier_calls_reach_the_templates_that_take_them_their_own_way(model):
    call = ToolCall("1", "weather", '{"city": "서울", "now": true}')
    used = Message("assistant", ("Wait.",), reasoning="Hmm.", tool_calls=(call,))
    request = GenerationRequest((*question().prompt, used), tools=tools(functions=FUNCTIONS[1:]))
    assert 'Wait.<|tool_call_start|>[weather(city="서울", now=True)]<|tool_call_end|>' in model.render(
        LFM2, request
    )
    assert model.render(PHI_4_MINI, request).startswith(
        '<|system|><|tool|>[{"name": "time"}]<|/tool|><|end|>'
    )
    assert "Hmm.\nWait." in model.render(HARMONY, request)
    with pytest.raises(HandrailError, match="one tool call in a message"):
        model.render(HARMONY, replace(request, prompt=(replace(used, tool_calls=(call, call)),)))


OWN = {
    "start_anchor": "<|im_start|>assistant",
    "fields": {
        "thinking": {"open": "[hm]", "close": "[/hm]"},
        "content": {"open": "[say]", "close": "<|im_end|>", "optional": False},
        "tool_calls": {
            "open_pattern": r"\[do (?P<name>\w+)\]",
            "close": "[/do]",
            "repeats": True,
            "content": "kv-lines",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}


def test_a_checkpoints_own_template_gives_what_transformers_parses(smollm2_folder):
    model, template = (
        ChatModel(smollm2_folder, "spelled", response_template=OWN),
        HERMES.replace("tool_call>", ""),
    )
    script = "[hm] Let me see. [/hm]\n[do weather]city: 서울[/do][say]\nI have asked.\n"
    heard = model.chat(template, ask(tools=tools()), script)
    expected = model.tokenizer.parse_response(script, prefix="")
    assert (heard.reasoning, heard.text) == (expected["thinking"], expected["content"])
    called = [{"name": name, "arguments": json.loads(text)} for name, text in heard.calls]
    assert called == [call["function"] for call in expected["tool_calls"]]
    assert model.chat(template, question(), script).text == script
    heard = model.chat(template, ask(stop=("[/hm]",)), script)
    assert (heard.reasoning, heard.text, heard[-1].stop_string) == ("Let me see.", "", "[/hm]")
    assert model.chat(template, ask(), "[hm]Cut sho").reasoning == "Cut sho"
    assert model.chat(template, ask(grammar=Grammar(GrammarKind.REGEX, "a")), "").text == "a"
    with pytest.raises(HandrailError, match="cannot be required"):
        model.chat(template, ask(tools=tools(ToolChoice.REQUIRED)), script)
    assert model.chat(HERMES, ask(tools=tools(ToolChoice.REQUIRED, only="time")), "").calls == BOTH[1:]


def test_a_damaged_template_is_reported_and_passed_over(smollm2_folder, caplog):
    model = ChatModel(smollm2_folder, "spelled", response_template={"fields": {}})
    assert "response_template is not used" in caplog.text
    assert model.chat(HERMES, ask(), "<think>Hmm</think>Yes").text == "Yes"
