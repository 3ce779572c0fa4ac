"""From a request's chat to the text that the model continues."""

from typing import Any

from jinja2 import TemplateError

from handrail.core.errors import HandrailError
from handrail.core.requests import GenerationRequest, Message


class ChatTemplate:
    """`templater` is a tokenizer, or the processor of a model that sees. Any thread may use it."""

    def __init__(self, templater: Any, *, sees: bool) -> None:
        self._templater = templater
        self._sees = sees

    def render(self, request: GenerationRequest) -> str:
        assert isinstance(request.prompt, tuple)
        if not self._templater.chat_template:
            raise HandrailError(
                "This model has no chat template; send text to continue as 'inputs' to POST /."
            )
        chat = [{"role": message.role, "content": self._content(message)} for message in request.prompt]
        try:
            return str(self._templater.apply_chat_template(chat, add_generation_prompt=True, tokenize=False))
        except TemplateError as error:
            raise HandrailError(f"The model's chat template refused the messages: {error}.") from error

    def _content(self, message: Message) -> str | list[dict[str, str]]:
        if not self._sees:
            return "".join(part for part in message.parts if isinstance(part, str))
        return [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": part.modality.value}
            for part in message.parts or ("",)
        ]
