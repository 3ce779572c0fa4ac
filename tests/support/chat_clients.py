"""A streamed chat with a tool round trip, written as the users of each client write it.

`python -m tests.support.chat_clients CLIENT URL MODEL TOOL_CHOICE` prints what came back, as JSON. It has a
process of its own because LiteLLM and LangChain set up logging, threads and caches as they are imported.
"""

import json
import os
import sys

QUESTION = {"role": "user", "content": "What is the weather in Oslo?"}
RESULT = "Snow, and 3 degrees below zero."
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
FUNCTION = {
    "name": "weather",
    "description": "Get the weather in a city.",
    "parameters": CITY | {"additionalProperties": False},
}
TOOLS = [{"type": "function", "function": FUNCTION}]
TOO_LONG = [{"role": "user", "content": "word " * 40_000}]
USAGE = {"stream_options": {"include_usage": True}}

_OFFLINE = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_MODE": "PRODUCTION",  # or it looks for a .env file
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NO_PROXY": "127.0.0.1",
}


def _result_of(call_id):
    return {"role": "tool", "tool_call_id": call_id, "content": RESULT}


def _report(call, answer, prompt_tokens, overflow=None):
    """`call` is a name and its arguments."""
    name, arguments = call
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    return {"call": [name, arguments], "answer": answer, "prompt_tokens": prompt_tokens, "overflow": overflow}


def _error_of(action):
    try:
        action()
    except Exception as error:
        return type(error).__name__
    return None


def with_openai(url, model, tool_choice):
    import openai

    chat = openai.OpenAI(base_url=url, api_key="none", max_retries=0).chat.completions

    def ask(messages, **options):
        with chat.stream(model=model, messages=messages, tools=TOOLS, **USAGE, **options) as stream:
            stream.until_done()
            return stream.current_completion_snapshot

    message = ask([QUESTION], tool_choice=tool_choice, max_tokens=150).choices[0].message
    [call] = message.tool_calls
    last = ask([QUESTION, message, _result_of(call.id)], max_tokens=30)
    answer = last.choices[0].message.content
    return _report((call.function.name, call.function.arguments), answer, last.usage.prompt_tokens)


def with_huggingface_hub(url, model, tool_choice):
    from huggingface_hub import InferenceClient

    client = InferenceClient(base_url=url, api_key="none")

    def ask(messages, **options):
        *chunks, last = client.chat_completion(
            messages, model=model, tools=TOOLS, stream=True, **USAGE, **options
        )
        assert all(chunk.system_fingerprint for chunk in (*chunks, last))
        return [chunk.choices[0].delta for chunk in chunks], last.usage

    deltas, _ = ask([QUESTION], tool_choice=tool_choice, max_tokens=150)
    pieces = [delta for delta in deltas if delta.tool_calls]  # which this client leaves to its user to join
    [call], arguments = pieces[0].tool_calls, "".join(one.tool_calls[0].function.arguments for one in pieces)
    whole = {**call, "function": {**call.function, "arguments": arguments}}
    message = {**pieces[0], "role": "assistant", "tool_calls": [whole]}
    deltas, usage = ask([QUESTION, message, _result_of(call.id)], max_tokens=30)
    answer = "".join(delta.content or "" for delta in deltas)
    return _report((call.function.name, arguments), answer, usage.prompt_tokens)


def with_litellm(url, model, tool_choice):
    import litellm

    litellm.telemetry, litellm.disable_hf_tokenizer_download, litellm.suppress_debug_info = False, True, True
    server = {"model": f"openai/{model}", "api_base": url, "api_key": "none", "max_retries": 0}

    def ask(messages, **options):
        chunks = litellm.completion(**server, messages=messages, tools=TOOLS, stream=True, **USAGE, **options)
        return litellm.stream_chunk_builder(list(chunks))

    message = ask([QUESTION], tool_choice=tool_choice, max_tokens=150).choices[0].message
    [call] = message.tool_calls
    last = ask([QUESTION, message, _result_of(call.id)], max_tokens=30)
    whole = litellm.completion(**server, messages=[QUESTION], max_tokens=1).choices[0].message
    ask([QUESTION, whole, QUESTION], max_tokens=1)  # only a whole reply has provider_specific_fields
    answer, overflow = last.choices[0].message.content, _error_of(lambda: ask(TOO_LONG))
    return _report((call.function.name, call.function.arguments), answer, last.usage.prompt_tokens, overflow)


def with_langchain(url, model, tool_choice):
    from langchain_core.messages import ToolMessage
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(model=model, base_url=url, api_key="none", max_retries=0, stream_usage=True)

    def ask(messages, tool_choice=None, **options):
        first, *rest = chat.bind_tools(TOOLS, tool_choice=tool_choice).stream(messages, **options)
        return sum(rest, first)

    message = ask([QUESTION], tool_choice, max_tokens=150)
    [call] = message.tool_calls
    last = ask([QUESTION, message, ToolMessage(RESULT, tool_call_id=call["id"])], max_tokens=30)
    overflow = _error_of(lambda: ask(TOO_LONG))
    return _report((call["name"], call["args"]), last.text, last.usage_metadata["input_tokens"], overflow)


def _stay_on_loopback(event, arguments):
    """Ends the process, as a client may swallow an exception."""
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
        print(f"The client looked for {arguments[0]}.", file=sys.stderr, flush=True)
        os._exit(1)


def keep_offline():
    os.environ.update(_OFFLINE)
    sys.addaudithook(_stay_on_loopback)


if __name__ == "__main__":
    keep_offline()
    print(json.dumps(globals()[f"with_{sys.argv[1]}"](*sys.argv[2:])))
