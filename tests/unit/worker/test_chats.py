import json

import pytest
from transformers import AutoProcessor, AutoTokenizer

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.requests import (
    ChatEnding,
    GenerationRequest,
    Grammar,
    GrammarKind,
    Media,
    Message,
    Modality,
    ToolCall,
    ToolChoice,
)
from handrail.worker.runtimes.generate import chats
from handrail.worker.runtimes.generate.chats import ChatTemplate
from tests.support.checkpoints import smolvlm2_folder
from tests.support.templates import HERMES, MAY_THINK, MISTRAL, MUST_THINK, ChatModel, question, tools

CALL = ToolCall("call_0123456789", "weather", '{"city":"Iğdır"}')
USED_A_TOOL = (
    Message("user", ("Warm", " there?"), name="Ada"),
    Message("assistant", (), reasoning="Look it up.", tool_calls=(CALL,)),
    Message("tool", ("21",), tool_call_id=CALL.id),
)


@pytest.fixture(scope="module")
def render(smollm2_folder):
    return ChatModel(smollm2_folder, "spelled").render


@pytest.fixture(scope="module")
def smollm2_template(smollm2_folder):
    return AutoTokenizer.from_pretrained(smollm2_folder).chat_template


@pytest.fixture(scope="module")
def processor():
    return AutoProcessor.from_pretrained(smolvlm2_folder())


def given(**arguments):
    return question(template_arguments_json=json.dumps(arguments))


def test_every_field_of_a_message_reaches_the_template(render):
    offer = tools(functions=[{"name": "time"}])
    assert render(MAY_THINK, GenerationRequest(USED_A_TOOL, tools=offer)) == (
        f"Tools: {offer.definitions_json}\n"
        "<|im_start|>user Ada: Warm there?<|im_end|>\n"
        "<|im_start|>assistant: <think>Look it up.</think>"
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Iğdır"}}\n</tool_call><|im_end|>\n'
        "<|im_start|>tool: 21<|im_end|>\n"
        "<|im_start|>assistant\n"
    )


def test_a_schema_is_shown_only_to_a_model_that_could_call_a_tool_instead(render):
    grammar = Grammar(GrammarKind.JSON_SCHEMA, '{"type":"array"}')
    notice = f"Give your final answer as JSON that fits this schema:\n{grammar.source}<|im_end|>"
    for start, system in (((), ""), ((Message("system", ("Be brief.",)),), "Be brief.\n\n")):
        request = GenerationRequest((*start, USED_A_TOOL[0]), grammar=grammar, tools=tools())
        assert f"<|im_start|>system: {system}{notice}" in render(MAY_THINK, request)
    assert render(MAY_THINK, question(grammar=grammar)) == render(MAY_THINK, question())


def test_a_message_that_ends_with_calls_is_not_continued(render):
    assert render(HERMES, GenerationRequest(USED_A_TOOL[:2])).endswith("<|im_end|>\n<|im_start|>assistant")
    with pytest.raises(HandrailError, match="cannot be continued"):
        render(HERMES, GenerationRequest(USED_A_TOOL[:2], chat_ending=ChatEnding.OPEN))


def test_an_effort_is_a_level_or_a_switch_whichever_the_template_has(render):
    def rendered(template, effort, **options):
        return render(template, question(reasoning_effort=effort, **options))

    assert rendered("Reasoning: {{ reasoning_effort }}", "low") == "Reasoning: low"
    for switch in ("{{ enable_thinking }}", "{{ thinking }}"):
        assert [rendered(switch, effort) for effort in ("none", "low", None)] == ["False", "True", ""]
    off = '{"enable_thinking": false}'
    assert rendered("{{ enable_thinking }}", "low", template_arguments_json=off) == "False"
    assert rendered(HERMES, "none") == rendered(HERMES, "high") == rendered(HERMES, None)
    assert rendered(MUST_THINK, "high") == rendered(MUST_THINK, None)
    with pytest.raises(HandrailError, match="cannot turn thinking off"):
        rendered(MUST_THINK, "none")


def test_empty_fields_are_left_out(render):
    assert render("{{ messages[0] | list | join(' ') }} {{ tools }}", question()) == "role content None"


def test_the_ids_of_another_model_are_made_to_fit_and_still_match(render):
    first, second = (part[:9] for part in render(MISTRAL, GenerationRequest(USED_A_TOOL)).split("#")[1:])
    assert first == second
    assert first.isalnum()


def test_a_checkpoint_s_own_template_for_tools_is_used_for_them(render):
    templates = {"default": "plain", "tool_use": HERMES}
    assert render(templates, question()) == "plain"
    assert render(templates, question(tools=tools())).startswith("Tools:")


def test_an_argument_is_a_variable_and_never_a_template(render):
    template = "{% if mood is not defined %}{% set mood = 'calm' %}{% endif %}{{ mood }}"
    assert [render(template, request) for request in (given(), given(mood="{{ 7 * 7 }}"))] == [
        "calm",
        "{{ 7 * 7 }}",
    ]


@pytest.mark.parametrize(
    "name", ["chat_template", "tokenize", "add_generation_prompt", "messages", "tools", "eos_token", "self"]
)
def test_an_argument_cannot_replace_what_the_server_sets(render, name):
    with pytest.raises(HandrailError, match=f"'{name}' is set by the server"):
        render(f"{{{{ {name} }}}}", given(**{name: "x"}))


def test_what_the_template_never_reads_is_refused_unless_it_changes_nothing(render, smollm2_template):
    plain = render(smollm2_template, question())
    for request in (given(enable_thinking=False), given(mood=None), question(tools=tools(ToolChoice.NONE))):
        assert render(smollm2_template, request) == plain
    assert render(MUST_THINK, given(enable_thinking=True)).endswith("<think>\n")
    for template, request, complaint in [
        (smollm2_template, given(enable_thinking=True), "does not read 'enable_thinking'"),
        (MUST_THINK, given(enable_thinking=False), "does not read 'enable_thinking'"),
        (smollm2_template, given(mood="calm"), "does not read 'mood'"),
        ("{{ range(1) | list }}", given(range=3), "does not read 'range'"),
        (smollm2_template, question(tools=tools()), "no place for tools"),
        (smollm2_template, GenerationRequest(USED_A_TOOL), "no place for tools"),
        ("{{ tools }}", GenerationRequest(USED_A_TOOL), "no place for earlier tool calls"),
    ]:
        with pytest.raises(HandrailError, match=complaint) as refusal:
            render(template, request)
        assert refusal.value.code is ErrorCode.UNSUPPORTED


@pytest.mark.parametrize(
    ("template", "request_", "complaint"),
    [
        (None, question(), "has no chat template"),
        ("{{ raise_exception('Roles must alternate.') }}", question(), r"messages: Roles must alternate\.$"),
        ("{{ messages[0].content + 1 }}", question(), "refused the messages"),
        ("{{ 1 // count }}", given(count=0), "refused the messages"),
        ("{{ mood }}", given(mood="\ud83d"), "surrogates"),
        ("{% if %}", question(), "refused the messages"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", question(), "recursion"),
        ("{{ messages.__class__.__name__ }}", question(), "unsafe"),
        ("{{ messages.append(1) }}", question(), "unsafe"),
        ("{{ range(count) | list }}", given(count=10**9), "too big"),
        (HERMES, question(template_arguments_json="[]"), "must be a JSON object"),
    ],
)
def test_a_template_that_fails_is_the_client_s_error(render, template, request_, complaint):
    with pytest.raises(HandrailError, match=complaint) as refusal:
        render(template, request_)
    assert refusal.value.code is ErrorCode.INVALID


def test_the_output_is_bounded_while_it_is_written(render):
    template, text = (
        "{% for _ in range(count) %}{{ text }}{% endfor %}",
        "a" * (chats.MAX_RENDERED_CHARACTERS // 8),
    )
    for count in (9, 100_000):
        with pytest.raises(HandrailError, match="longer than"):
            render(template, given(count=count, text=text))
    assert len(render(template, given(count=8, text=text))) == chats.MAX_RENDERED_CHARACTERS


@pytest.mark.parametrize("template", ["{% for _ in range(9) %}{% endfor %}", "{{ messages }}"])
def test_rendering_stops_at_its_deadline(render, monkeypatch, template):
    monkeypatch.setattr(chats, "RENDER_TIMEOUT_S", -1.0)
    with pytest.raises(HandrailError, match="took over"):
        render(template, question())


PARTS = "{% for part in message.content %}{{ part.text or '<image>' }}{% endfor %}"


@pytest.mark.parametrize("others", [PARTS, "{{ message.content }}", "{{ '' + message.content }}"])
def test_a_vision_template_gets_text_in_the_form_that_it_reads(processor, monkeypatch, others):
    turn = f"{{% if message.role == 'user' %}}{PARTS}{{% else %}}{others}{{% endif %}}"
    monkeypatch.setattr(processor, "chat_template", f"{{% for message in messages %}}{turn}|{{% endfor %}}")
    chat = (
        Message("system", ("Be brief.",)),
        Message("user", (Media(Modality.IMAGE, b""), "What?")),
        Message("assistant", ("A cat.",)),
    )
    render = ChatTemplate(processor, sees=True).render
    assert (
        render(GenerationRequest(chat, chat_ending=ChatEnding.NEW_TURN)) == "Be brief.|<image>What?|A cat.|"
    )
    assert render(GenerationRequest(chat)) == "Be brief.|<image>What?|A cat."


def test_smolvlm_takes_a_system_message_and_a_video(processor):
    chat = (Message("system", ("Be brief.",)), Message("user", ("What?", Media(Modality.VIDEO, b""))))
    assert ChatTemplate(processor, sees=True).render(GenerationRequest(chat)) == (
        "<|im_start|>System: Be brief.<end_of_utterance>\nUser: What?<video><end_of_utterance>\nAssistant:"
    )


@pytest.mark.parametrize("arguments", ['{"city": "Os', '{"city": "\\ud83d"}'])
def test_a_call_that_the_model_got_wrong_may_be_sent_back(render, arguments):
    chat = (Message("assistant", (), tool_calls=(ToolCall("1", "weather", arguments),)),)
    assert json.dumps({"invalid_json": arguments}) in render(HERMES, GenerationRequest(chat))


def test_a_preference_about_thinking_counts_only_where_the_template_has_a_switch(render):
    avoiding = question(prefers_reasoning=False, reasoning_effort="high")
    assert render(MAY_THINK, avoiding) == render(MAY_THINK, question(reasoning_effort="none"))
    assert render(MAY_THINK, question(prefers_reasoning=True)) != render(MAY_THINK, avoiding)
    assert render(MUST_THINK, avoiding) == render(MUST_THINK, question())
