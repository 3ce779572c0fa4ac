"""How many tokens a model takes and gives."""

from dataclasses import dataclass

from handrail.core.errors import HandrailError
from handrail.engine.engine import TooLongError


@dataclass(frozen=True, slots=True)
class ContextLimits:
    prompt_tokens: int
    reply_tokens: int  # with the prompt, unless that is separate
    separate_prompt: bool = False  # an encoder reads it
    remedy: str = ""  # names the flag, if one makes it shorter than the model's own

    def check(self, prompt_tokens: int) -> None:
        if not prompt_tokens:
            raise HandrailError("The prompt is empty.")
        if prompt_tokens + (not self.separate_prompt) > self.prompt_tokens:
            holds = "" if self.separate_prompt else ", which must also hold the reply"
            raise TooLongError(
                f"The prompt has {prompt_tokens} tokens, too many for the context of "
                f"{self.prompt_tokens} tokens{holds}."
            )
