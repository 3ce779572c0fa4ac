"""A streamed tool round trip over agents' protocols, written as the users of each client write it.

`python -m tests.support.agent_clients URL MODEL KEY` prints, for each client, the cities that the tool was
asked about, the pieces in which its arguments came, and the answer.
"""

import asyncio
import json
import sys

from tests.support.chat_clients import QUESTION, RESULT, keep_offline

DESCRIPTION = "Get the weather in a city."
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
MOST_TOKENS = 40
_ARGUMENTS = "response.function_call_arguments.delta"


def with_openai(url, model, key):
    import openai

    responses = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0).responses
    tools = [{"type": "function", "name": "weather", "description": DESCRIPTION, "parameters": CITY}]
    options, pieces = {"model": model, "tools": tools, "max_output_tokens": MOST_TOKENS}, []

    def ask(items, **more):
        with responses.stream(input=items, **options, **more) as stream:
            pieces.extend(event.delta for event in stream if event.type == _ARGUMENTS)
            return stream.get_final_response()

    first = ask([QUESTION])
    [call] = first.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    return (
        [json.loads(call.arguments)["city"]],
        pieces,
        ask([result], previous_response_id=first.id).output_text,
    )


def with_agents(url, model, key):
    import agents
    import openai
    import pydantic

    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
    agents.set_default_openai_client(client, use_for_tracing=False)
    cities = []

    @agents.function_tool(description_override=DESCRIPTION)
    def weather(city: str) -> str:
        cities.append(city)
        return RESULT

    class Forecast(pydantic.BaseModel):
        summary: str

    async def run():
        settings = agents.ModelSettings(max_tokens=MOST_TOKENS)
        agent = agents.Agent(
            name="Forecaster", model=model, model_settings=settings, tools=[weather], output_type=Forecast
        )
        result = agents.Runner.run_streamed(agent, QUESTION["content"], max_turns=2)
        events = [one.data async for one in result.stream_events() if one.type == "raw_response_event"]
        pieces = [event.delta for event in events if event.type == _ARGUMENTS]
        return cities, pieces, result.final_output.summary

    return asyncio.run(run())


def with_anthropic(url, model, key):
    import anthropic

    messages = anthropic.Anthropic(base_url=url, api_key=key, max_retries=0).messages
    tools, pieces = [{"name": "weather", "description": DESCRIPTION, "input_schema": CITY}], []

    def ask(*chat):
        with messages.stream(model=model, messages=chat, tools=tools, max_tokens=MOST_TOKENS) as stream:
            pieces.extend(event.partial_json for event in stream if event.type == "input_json")
            return stream.get_final_message().content

    [call] = ask(QUESTION)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    [answer] = ask(QUESTION, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]})
    return [call.input["city"]], pieces, answer.text


if __name__ == "__main__":
    keep_offline()
    print(
        json.dumps({one.__name__: one(*sys.argv[1:]) for one in (with_openai, with_anthropic, with_agents)})
    )
