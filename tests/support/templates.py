"""Small chat templates that write tool calls and thinking as real families do, on SmolLM2's tokenizer."""

import json

from transformers import AutoTokenizer

from handrail.core.requests import GenerationRequest, Message, Tools
from handrail.worker.runtimes.generate.chats import ChatTemplate
from tests.support.replies import ScriptedModel

_TURNS = """
{%- if tools %}Tools: {{ tools | tojson }}
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{%- if message.name %} {{ message.name }}{% endif %}: {{ message.content }}CALLS<|im_end|>
{% endfor %}<|im_start|>assistant
"""
HERMES = _TURNS.replace(
    "CALLS",
    """{% for call in message.tool_calls %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}""",
)
HERMES_LIST = 'Answer as <tool_call>[{"name": ..., "arguments": ...}]</tool_call>.' + _TURNS.replace(
    "CALLS", ""
)
MISTRAL = _TURNS.replace(
    "CALLS",
    """{% for id in (message.tool_calls or []) | map(attribute="id") | list + [message.tool_call_id] if id %}
{% if id | length != 9 %}{{ raise_exception("An id has nine characters") }}{% endif %} #{{ id }}{% endfor %}
{% if message.tool_calls %}[TOOL_CALLS]{{ message.tool_calls | map(attribute="function") | list | tojson }}
{% endif %}""",
)
LLAMA = "<|start_header_id|>" + _TURNS.replace(
    "CALLS",
    """{% for call in message.tool_calls %}
{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}{% endfor %}""",
)
MAY_THINK = (
    HERMES.replace(
        "{{ message.content }}",
        "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
        "{{ message.content }}",
    )
    + "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}"
)
MUST_THINK = HERMES + "{{ '<think>\\n' }}"
GRANITE_3 = "{# <|start_of_role|> #}Answer with <|tool_call|> and a list." + _TURNS.replace("CALLS", "")
PHI_4_MINI = """{% for message in messages %}<|{{ message.role }}|>{{ message.content }}
{%- if message.tools %}<|tool|>{{ message.tools }}<|/tool|>{% endif %}<|end|>{% endfor %}<|assistant|>"""
QWEN_XML = _TURNS.replace(
    "CALLS",
    """{% for call in message.tool_calls %}<tool_call><function={{ call.function.name }}>
{{ call.function.arguments | tojson }}</function></tool_call>{% endfor %}{# </think> #}""",
)
LFM2 = _TURNS.replace("CALLS", "").replace("Tools: ", "List of tools: ")
GEMMA_4 = """{# <|tool_call>call: #}{{ tools | tojson }}{% for message in messages %}
<|turn>{{ message.role | replace("assistant", "model") }}
{{ message.content }}
{% endfor %}{% if add_generation_prompt %}{{ '<|turn>model\\n' }}
{%- if enable_thinking is false %}{{ '<|channel>thought\\n<channel|>' }}{% endif %}{% endif %}"""
HARMONY = """{% for tool in tools or [] %}{{ tool.function.name + tool.function.description }}{% endfor %}
{% for message in messages %}<|start|>{{ message.role }}<|channel|>final<|message|>{{ message.content }}
{{- message.tool_calls | default("") | tojson }}<|end|>{% endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""

MARKERS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|python_tag|>"),
    *("<|tool_call|>", "<|/tool_call|>", "<|tool_call_start|>", "<|tool_call_end|>"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
    *("<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>", "<|call|>"),
]
MARKER_KINDS = ["spelled", "added", "special"]

WEATHER = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Iğdır", "서울"]}},
}
FUNCTIONS = [{"name": "weather", "parameters": WEATHER}, {"name": "time"}]


def tools(*choice, functions=FUNCTIONS, **options):
    return Tools(json.dumps([{"type": "function", "function": one} for one in functions]), *choice, **options)


def question(**options):
    return GenerationRequest((Message("user", ("Hi",)),), **options)


class ChatModel(ScriptedModel):
    """Its markers are several tokens, an ordinary added token or a special one."""

    def __init__(self, folder, marker_kind, **options):
        tokenizer = AutoTokenizer.from_pretrained(folder, **options)
        if marker_kind != "spelled":
            tokenizer.add_tokens(MARKERS, special_tokens=marker_kind == "special")
        super().__init__(tokenizer, context_tokens=800)

    def render(self, template, request):
        self.tokenizer.chat_template = template
        return ChatTemplate(self.tokenizer, sees=False).render(request)

    def chat(self, template, request, script):
        return self.answer(request, script, prompt=self.render(template, request))
