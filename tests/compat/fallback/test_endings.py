"""Where a prompt and a reply end, on transformers."""

from handrail.core.events import FinishReason
from handrail.core.requests import ChatEnding, Message
from tests.support.fallbacks import COUNT, PROMPT, ask, reference, save_tiny, tokenizer

TEMPLATE = (
    "{% for message in messages %}{{ message.content }} end {% endfor %}{{ 'go' * add_generation_prompt }}"
)


def test_the_assistants_last_message_is_continued(tmp_path, load):
    model = save_tiny(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    runtime = load(tmp_path)
    chat = (Message("user", ("one",)), Message("assistant", ("two",)))

    def after(text):
        return reference(model, prompt=tokenizer()(text, add_special_tokens=False, return_tensors="pt"))

    assert ask(runtime, chat).text == after("one end two")
    assert ask(runtime, chat, chat_ending=ChatEnding.NEW_TURN).text == after("one end two end go")
    assert after("one end two") != after("one end two end go")


def test_a_special_token_or_an_id_stops_the_reply(tmp_path, load):
    model = save_tiny(tmp_path, forced_eos_token_id=2)  # <unk>, which is special and no end token
    runtime = load(tmp_path)
    assert ask(runtime)[-1].reason is FinishReason.LENGTH
    assert ask(runtime, stop=("<unk>",))[-1].reason is FinishReason.STOP_STRING

    inputs = tokenizer()(PROMPT, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=COUNT)[0, -COUNT:].tolist()
    place = max(map(tokens.index, tokens[:-1]))
    cut = ask(runtime, stop_token_ids=(tokens[place],))
    assert cut.text == reference(model, count=place, forced_eos_token_id=None)
    assert cut[-1].generated_tokens == place + 1
