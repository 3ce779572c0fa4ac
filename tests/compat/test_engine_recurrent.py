"""A model with recurrent layers behind a real server."""

import re

import openai

from tests.support.recurrent import make_model
from tests.support.servers import serve
from tests.support.tokenizers import make_tokenizer


def test_a_chats_next_turn_goes_on_from_the_saved_state(tmp_path):
    make_model("qwen3_5_text", vocab_size=512).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    with (
        serve(f"hybrid={tmp_path}", "--weights", "exact") as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client,
    ):

        def ask(messages, **extra):
            options = {"temperature": 0, "max_tokens": 60, "logprobs": True, "extra_body": extra}
            return client.chat.completions.create(model="hybrid", messages=messages, **options)

        # Digits are a token each, so the reply has the same tokens when it comes back as text.
        chat = [{"role": "user", "content": "1234567890" * 5}]
        first = ask(chat, response_format={"type": "regex", "value": r"[0-9]{40}"})
        chat += [first.choices[0].message, {"role": "user", "content": "More."}]
        again, cold = ask(chat), ask(chat, cache_salt="another")
    assert re.fullmatch(r"[0-9]{40}", first.choices[0].message.content)
    cached = [one.usage.prompt_tokens_details.cached_tokens for one in (again, cold)]
    assert cached == [96, 0]
    assert first.usage.prompt_tokens < 96
    found, expected = (one.choices[0].logprobs.content for one in (again, cold))
    assert [one.token for one in found] == [one.token for one in expected]
    assert max(abs(one.logprob - other.logprob) for one, other in zip(found, expected, strict=True)) < 1e-4
