import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from handrail.core.errors import HandrailError
from handrail.core.events import FinishReason, MoreArguments, Text
from handrail.core.requests import (
    ChatEnding,
    GenerationRequest,
    Grammar,
    GrammarKind,
    Message,
    ToolCall,
    ToolChoice,
    Tools,
)
from handrail.worker.runtimes.generate.replies.reasoning import ReasoningParser, Thinking
from handrail.worker.runtimes.generate.replies.tool_parser import ToolCallParser
from handrail.worker.runtimes.generate.replies.tools import tool_set_for
from tests.support.templates import (
    FUNCTIONS,
    GRANITE_3,
    HERMES,
    HERMES_LIST,
    LLAMA,
    MARKER_KINDS,
    MAY_THINK,
    MISTRAL,
    MUST_THINK,
    PHI_4_MINI,
    ChatModel,
    question,
    tools,
)

DIGITS = Grammar(GrammarKind.REGEX, r"\d{3}")
THINKING_OFF = '{"enable_thinking": false}'
WEATHER, TIME = '{"name": "weather", "arguments": {"city": "서울"}}', '{"name": "time", "arguments": {}}'
BOTH = [("weather", '{"city": "서울"}'), ("time", "{}")]
TAGGED = f"<tool_call>\n{WEATHER}\n</tool_call>"
# For each format: its template, what a model writes, and the calls in that.
FORMATS = {
    "hermes": (HERMES, f"{TAGGED}\n<tool_call>\n{TIME}\n</tool_call>", BOTH),
    "hermes list": (HERMES_LIST, f"<tool_call>[{WEATHER}, {TIME}]</tool_call>", BOTH),
    "mistral": (MISTRAL, f"[TOOL_CALLS] [{WEATHER}, {TIME}]", BOTH),
    "granite 3": (GRANITE_3, f"<|tool_call|>[{WEATHER}, {TIME}]", BOTH),
    "phi-4-mini": (PHI_4_MINI, f"<|tool_call|>[{WEATHER}, {TIME}]<|/tool_call|>", BOTH),
    "llama": (LLAMA, WEATHER.replace("arguments", "parameters"), BOTH[:1]),
}
each_format = pytest.mark.parametrize(("template", "script", "calls"), FORMATS.values(), ids=FORMATS)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)


@pytest.fixture(scope="module", params=MARKER_KINDS)
def model(request, smollm2_folder):
    return ChatModel(smollm2_folder, request.param)


@pytest.mark.parametrize(
    ("template", "arguments", "script", "reasoning", "text"),
    [
        (MAY_THINK, "{}", "<think>\na < b\n\nso\n</think>\n\nYes </think>", "a < b\n\nso", "Yes </think>"),
        (MAY_THINK, "{}", "<think>\n\n</think>\n\nYes", "", "Yes"),
        (MAY_THINK, "{}", "<thin ice", "", "<thin ice"),
        (MAY_THINK, "{}", "<think>\ncut </thi", "cut </thi", ""),
        (MUST_THINK, "{}", "Hmm.\n</think>\n\nYes", "Hmm.", "Yes"),
        (MAY_THINK, THINKING_OFF, "Yes", "", "Yes"),
    ],
)
def test_reasoning_is_sent_apart_from_the_answer(model, template, arguments, script, reasoning, text):
    heard = model.chat(template, question(separate_reasoning=True, template_arguments_json=arguments), script)
    assert (heard.reasoning, heard.text) == (reasoning, text)


def test_reasoning_that_is_not_asked_for_reads_as_transformers_decodes_it(model):
    script = model.encode("<think>\nHmm.\n</think>\n\nYes")
    heard = model.chat(MAY_THINK, question(), script)
    assert (heard.reasoning, heard.text) == ("", model.tokenizer.decode(script, skip_special_tokens=True))


def test_stop_strings_apply_to_the_answer(model):
    request = question(separate_reasoning=True, stop=("\n", "END"))
    heard = model.chat(MAY_THINK, request, "<think>\nEND it\n</think>\n\nThe END is near")
    assert (heard.reasoning, heard.text, heard[-1].stop_string) == ("END it", "The ", "END")


@pytest.mark.parametrize(
    ("stop", "script", "reasoning", "text"),
    [
        ("<|im_start|>", "Yes<|im_start|>user", "", "Yes"),
        ("<|im_start|>", "<think>\nHmm<|im_start|>user", "Hmm", ""),
        ("\n<|im_start|>user", "A\n<|im_start|>tool B\n<|im_start|>user C", "", "A\ntool B"),
        ("\n<|im_start|>user", "<think>\nA<|im_start|>B</think>C\n<|im_start|>user D", "AB", "C"),
        (".<|im_end|>", "One. Two.<|im_end|>", "", "One. Two"),
        ("</think>", "<think>\nHmm.\n</think>\n\nYes", "Hmm.", ""),
        ("start", "A<|im_start|>B start", "", "AB "),
    ],
)
def test_a_stop_string_sees_the_special_tokens_that_it_names(model, stop, script, reasoning, text):
    heard = model.chat(MAY_THINK, question(separate_reasoning=True, stop=(stop,)), script)
    assert (heard.reasoning, heard.text, heard[-1].reason) == (reasoning, text, FinishReason.STOP_STRING)


def test_under_a_grammar_a_stop_token_ends_the_reply_once_it_is_complete(model):
    request = question(grammar=Grammar(GrammarKind.REGEX, r"\d+"), stop=("<|im_start|>",))
    assert model.chat(HERMES, request, "12<|im_start|>34").text == "12"
    assert model.chat(HERMES, request, "<|im_start|>").text.isdigit()


@pytest.mark.parametrize(
    ("start", "script", "reasoning", "text"),
    [
        ("Mango,", " and fig", "", " and fig"),
        ("Mango", "\n\nFig", "", "\n\nFig"),
        ("<think>\n" + "Well, " * 20 + "so", "\nyes\n</think>\n\nYes", "\nyes", "Yes"),
        ("<think>\nHmm\n</think>\n\nIt", " is", "", " is"),
        ("", "<think>\nHmm\n</think>\n\nYes", "Hmm", "Yes"),
    ],
)
def test_a_continued_message_goes_on_as_it_began(model, start, script, reasoning, text):
    chat = (*question().prompt, Message("assistant", (start,)))
    heard = model.chat(MAY_THINK, GenerationRequest(chat, separate_reasoning=True), script)
    assert (heard.reasoning, heard.text) == (reasoning, text)


@pytest.mark.parametrize(("template", "opening"), [(MAY_THINK, "<think>\n"), (MUST_THINK, "")])
def test_a_grammar_applies_after_the_reasoning(model, template, opening):
    script = f"{opening}Say {{12}}\n</think>\n\n123456"
    heard = model.chat(template, question(separate_reasoning=True, grammar=DIGITS), script)
    assert (heard.reasoning, heard.text, heard[-1].reason) == ("Say {12}", "123", FinishReason.EOS)
    assert model.chat(template, question(grammar=DIGITS), script).text == script[:-3]


@pytest.mark.parametrize(("template", "arguments"), [(MAY_THINK, THINKING_OFF), (HERMES, "{}")])
def test_a_grammar_leaves_no_room_for_thinking_that_is_off(model, template, arguments):
    request = question(separate_reasoning=True, grammar=DIGITS, template_arguments_json=arguments)
    heard = model.chat(template, request, "<think>\nHmm.\n</think>\n\n123")
    assert (heard.reasoning, len(heard.text), heard.text.isdigit()) == ("", 3, True)


def test_a_model_that_may_think_may_also_answer_at_once(model):
    assert model.chat(MAY_THINK, question(separate_reasoning=True, grammar=DIGITS), "4567").text == "456"


@each_format
@pytest.mark.parametrize("offer", [tools(), tools(ToolChoice.REQUIRED)], ids=["auto", "required"])
def test_calls_become_events_that_the_template_takes_back(model, template, script, calls, offer):
    request = question(tools=offer)
    heard = model.chat(template, request, script)
    assert (heard.calls, heard.text, heard[-1].reason) == (calls, "", FinishReason.EOS)
    made = heard.whole_calls
    assert len({call.id for call in made}) == len(calls)
    results = (Message("tool", ("21 degrees",), tool_call_id=call.id) for call in made)
    chat = (*request.prompt, Message("assistant", (), tool_calls=made), *results)
    text = model.render(template, replace(request, prompt=chat))
    assert '{"city": "서울"}' in text
    assert "21 degrees" in text
    assert template != MISTRAL or text.count(made[0].id) == 2


@each_format
@pytest.mark.parametrize("choice", [ToolChoice.AUTO, ToolChoice.REQUIRED])
def test_without_parallel_calls_there_is_one(model, template, script, calls, choice):
    heard = model.chat(template, question(tools=tools(choice, parallel=False)), script)
    assert (heard.calls, heard.text, heard[-1].reason) == (calls[:1], "", FinishReason.EOS)


@each_format
def test_a_call_is_forced_on_a_model_that_would_rather_talk(model, template, script, calls):
    heard = model.chat(template, question(tools=tools(ToolChoice.REQUIRED, only="weather")), "No, thanks.")
    ((name, arguments),) = heard.calls
    assert (name, heard.text) == ("weather", "")
    assert json.loads(arguments) in [{"city": "Iğdır"}, {"city": "서울"}]
    assert (
        model.chat(template, question(tools=tools(ToolChoice.REQUIRED, only="time")), script).calls
        == BOTH[1:]
    )


@each_format
@pytest.mark.parametrize("parallel", [True, False])
def test_an_optional_call_need_not_be_made(model, template, script, calls, parallel):
    heard = model.chat(template, question(tools=tools(parallel=parallel)), "It is [very] {warm} <today>. ")
    assert (heard.calls, heard.text) == ([], "It is [very] {warm} <today>. ")
    assert len(heard.of(Text)) > 5


@each_format
def test_no_call_is_made_when_none_is_allowed(model, template, script, calls):
    request = question(tools=tools(ToolChoice.NONE))
    assert "weather" not in model.render(template, request)
    heard = model.chat(template, request, script)
    assert (heard.calls, "서울" in heard.text) == ([], True)


def test_a_strict_function_is_held_to_its_schema_though_the_call_is_optional(model):
    script = "Let me see.\n" + TAGGED.replace("서울", "Paris")
    assert model.chat(HERMES, question(tools=tools()), script).calls == [("weather", '{"city": "Paris"}')]
    heard = model.chat(HERMES, question(tools=tools(functions=[FUNCTIONS[0] | {"strict": True}])), script)
    assert heard.text == "Let me see."
    assert json.loads(heard.calls[0][1])["city"] in ("Iğdır", "서울")


@pytest.mark.parametrize(
    "tags",
    [
        {"type": "array", "uniqueItems": True},
        {"propertyNames": {"maxLength": 3}},
        {"oneOf": [{"type": "array"}, {"minItems": 1}]},
        {"$ref": "#/nowhere"},
        {"examples": [0] * 6000},
    ],
    ids=lambda schema: list(schema)[-1],
)
def test_a_function_that_is_not_strict_may_have_any_schema(model, tags):
    loose = {"name": "tag", "parameters": {"properties": {"tags": tags}}}
    script = '<tool_call>\n{"name": "tag", "arguments": {"tags": ["a"]}}\n</tool_call>'
    for offer in (
        tools(functions=[FUNCTIONS[0] | {"strict": True}, loose]),
        tools(functions=[loose], parallel=False),
        tools(ToolChoice.REQUIRED, functions=[loose]),
    ):
        heard = model.answer(question(tools=offer), script, prompt=model.render(HERMES, question()))
        assert heard.calls == [("tag", '{"tags": ["a"]}')]


def test_an_optional_call_is_the_models_own_unless_its_function_is_strict(model):
    beside_strict = tools(functions=[FUNCTIONS[0], FUNCTIONS[1] | {"strict": True}])
    for offer in (beside_strict, tools(parallel=False)):
        heard = model.chat(HERMES, question(tools=offer), TAGGED.replace("서울", "Paris"))
        assert heard.calls == [("weather", '{"city": "Paris"}')]


@pytest.mark.parametrize("choice", [ToolChoice.AUTO, ToolChoice.REQUIRED])
@pytest.mark.parametrize("separate", [True, False])
def test_a_call_that_is_only_thought_of_is_not_made(model, choice, separate):
    thought = f"Maybe {TIME} in tags" if choice is ToolChoice.REQUIRED else f"<tool_call>{TIME}</tool_call>"
    script = f"<think>\n{thought}\n</think>\n\n{TAGGED}"
    heard = model.chat(MAY_THINK, question(tools=tools(choice), separate_reasoning=separate), script)
    assert heard.calls == BOTH[:1]
    assert (heard.reasoning, heard.text) == ((thought, "") if separate else ("", script.removesuffix(TAGGED)))


def test_with_a_grammar_and_tools_the_model_answers_or_calls(model):
    request = question(tools=tools(), grammar=DIGITS)
    assert model.chat(HERMES, request, "12345").text == "123"
    assert model.chat(HERMES, request, TAGGED).calls == BOTH[:1]
    with pytest.raises(HandrailError, match="cannot be combined"):
        model.chat(LLAMA, request, "")


@pytest.mark.parametrize(
    ("template", "script", "text"),
    [
        (HERMES, f"Wait.\n{TAGGED}\nDone.", "Wait.Done."),
        (HERMES, f"<tool_call>{WEATHER}", ""),
        (HERMES, '<tool_call>{"name": "weather", "arguments": "{\\"city\\": \\"서울\\"}"}</tool_call>', ""),
        (MISTRAL, f"[TOOL_CALLS][{WEATHER}]\n\nDone.", "Done."),
        (LLAMA, f"<|python_tag|>{WEATHER}", ""),
        (HERMES, '<tool_call>{"arguments": {"city": "서울"}, "name": "weather"}</tool_call>', ""),
        (HERMES, f'<tool_call>{WEATHER[:-1]}, "id": 1}}</tool_call>', ""),
        (HERMES, f"<tool_call>{WEATHER[:-1]}</tool_call>Done.", "Done."),
        (MISTRAL, f"[TOOL_CALLS] [{WEATHER}, 3]", "3]"),
    ],
)
def test_calls_are_found_however_the_model_frames_them(model, template, script, text):
    heard = model.chat(template, question(tools=tools()), script)
    assert (heard.calls, heard.text) == (BOTH[:1], text)


@pytest.mark.parametrize(
    ("template", "script"),
    [
        (HERMES, 'See \n<tool_call>\n{"name": "weather", \n</tool_call> then'),
        (HERMES, '<tool_call>{"name": "launch", "arguments": {}}</tool_call>'),
        (HERMES, '<tool_call>{"name": ["time"]}</tool_call>'),
        (HERMES, '<tool_call>{"name": "time", "arguments": 3}</tool_call>'),
        (HERMES, '<tool_call>{"arguments": {"a": NaN}, "name": "time"}</tool_call>'),
        (HERMES, '<tool_call>{"arguments": {"a": "\\ud83d"}, "name": "time"}</tool_call>'),
        (HERMES, '<tool_call>{"name": "time}</tool_call> and <tool_c'),
        (HERMES_LIST, "<tool_call>[]</tool_call>"),
        (MISTRAL, f"[TOOL_CALLS] [3, {WEATHER}]"),
        (LLAMA, '{"name": "Ada", "age": 36}'),
    ],
)
def test_a_malformed_call_comes_back_as_text(model, template, script):
    heard = model.chat(template, question(tools=tools()), script)
    assert (heard.calls, heard.text) == ([], script)


@each_format
def test_arguments_are_sent_as_they_are_written(model, template, script, calls):
    heard = model.chat(template, question(tools=tools(), top_tokens=0), script)
    pieces = [event.text for event in heard.of(MoreArguments)]
    assert {"city", "서", "울"} <= set(pieces)
    assert heard.index(heard.of(ToolCall)[0]) < len(heard) - 10


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ('{"a": NaN}}', '{"a": NaN}'),
        ('{"a": [{"b": "}"}]\n', '{"a": [{"b": "}"}]'),
        ('{ "a":1 000 }}', '{"a": 1 000}'),
        ('{"a": "two\nlines"}}', '{"a": "two\\nlines"}'),
    ],
)
def test_a_call_that_goes_wrong_once_it_has_begun_does_not_harm_the_next(model, written, arguments):
    script = f'<tool_call>{{"name": "time", "arguments": {written}</tool_call>\n{TAGGED}'
    heard = model.chat(HERMES, question(tools=tools()), script)
    assert (heard.calls, heard.text) == ([("time", arguments), BOTH[0]], "")


@pytest.mark.parametrize("grammar", [None, DIGITS])
def test_an_answer_follows_thinking_that_has_spent_its_budget(model, grammar):
    request = question(separate_reasoning=True, reasoning_budget=5, grammar=grammar)
    closing = model.encode("</think>")
    script = model.encode("so" + " so" * (4 + len(closing))) + model.encode("\n\n123")
    heard = model.chat(MUST_THINK, request, script)
    assert (heard.reasoning, heard.text, heard[-1].reasoning_tokens) == (
        "so" + " so" * 4,
        "123",
        5 + len(closing),
    )


def test_a_call_that_is_cut_short_stays_unfinished_or_is_text_if_it_had_no_name_yet(model):
    heard = model.chat(HERMES, question(tools=tools(), stop=("울",)), TAGGED)
    assert (heard.calls, heard.text) == ([("weather", '{"city": "서')], "")
    heard = model.chat(HERMES, question(tools=tools(ToolChoice.REQUIRED), max_new_tokens=9), TAGGED)
    assert heard.text == model.tokenizer.decode(model.encode(TAGGED)[:9])


def test_a_closing_tag_inside_an_argument_does_not_close_the_call(model):
    arguments = json.dumps({"city": 'a \\" </tool_call> \\'})
    script = f'<tool_call>{{"name": "weather", "arguments": {arguments}}}</tool_call>'
    assert model.chat(HERMES, question(tools=tools()), script).calls == [("weather", arguments)]


@pytest.mark.parametrize(
    ("template", "offer", "complaint"),
    [
        (HERMES.replace("<tool_call>", "<call>"), tools(), "format for tool calls is unknown"),
        (HERMES.replace("<tool_call>", "<tool_call><arg_key>"), tools(), "format for tool calls is unknown"),
        (MISTRAL + "[ARGS]", tools(), "format for tool calls is unknown"),
        (HERMES, tools(ToolChoice.REQUIRED, only="launch"), "'launch' must be called"),
        (HERMES, tools(ToolChoice.REQUIRED, functions=[]), "has no tools"),
        (HERMES, tools(functions=FUNCTIONS * 2), "same name"),
        (HERMES, Tools('[{"name": "time"}]'), "must have a 'function'"),
        (HERMES, tools(functions=[{"name": "a", "parameters": {"not": {}}, "strict": True}]), "schema"),
    ],
)
def test_tools_that_cannot_be_honoured_are_refused(model, template, offer, complaint):
    with pytest.raises(HandrailError, match=complaint):
        model.chat(template, question(tools=offer), "")


def test_tools_and_template_arguments_need_a_chat(model):
    for options in (
        {"template_arguments_json": THINKING_OFF},
        {"tools": tools()},
        {"chat_ending": ChatEnding.OPEN},
    ):
        with pytest.raises(HandrailError, match="need a chat"):
            model.answer(GenerationRequest("Hi", **options), "")


FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|python_tag|>", TIME]
FRAGMENTS += [TIME[:-2], f"<tool_call>[{WEATHER}, "]
texts = st.lists(st.sampled_from([*FRAGMENTS, *'<\n\n a"[]']), max_size=10).map("".join)


@seeded
@given(texts, st.sampled_from([Thinking.POSSIBLE, Thinking.BEGUN]), st.booleans())
def test_reasoning_is_the_same_wherever_the_pieces_break(text, state, verbatim):
    splitter = ReasoningParser(state, verbatim=verbatim)
    pieces = [*map(splitter.push, text), splitter.push("", last=True)]
    whole = ReasoningParser(state, verbatim=verbatim).push(text, last=True)
    assert tuple(map("".join, zip(*pieces, strict=True))) == whole
    assert not verbatim or "".join(whole) == text


@seeded
@given(texts, st.sampled_from([HERMES, MISTRAL, LLAMA]))
def test_calls_are_the_same_wherever_the_pieces_break_and_no_other_text_is_lost(text, template):
    def read(pieces):
        finder = ToolCallParser(tool_set_for(question(tools=tools()), template))
        found = [item for piece in pieces for item in finder.push(piece)] + finder.push("", last=True)
        spell = {
            str: str,
            ToolCall: lambda call: "\0" + call.arguments_json,
            MoreArguments: lambda one: one.text,
        }
        return "".join(spell[type(item)](item) for item in found)

    assert read(text) == read([text])
    assert "\0" in read(text) or read(text) == text
