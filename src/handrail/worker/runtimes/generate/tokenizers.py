"""The text side of a model and of its adapters: tokenizer, template, end tokens and generation config."""

from dataclasses import replace
from pathlib import Path
from weakref import WeakValueDictionary

from handrail.worker.runtimes.generate.context import ContextLimits
from handrail.worker.runtimes.generate.processors import adapt_processor, digest_processor
from handrail.worker.runtimes.generate.replies import ReplyFactory
from handrail.worker.runtimes.generate.replies.defaults import (
    GenerationDefaults,
    has_generation_config,
    read_defaults,
)
from handrail.worker.runtimes.generate.tokens import TextEncoder


class Tokenizers:
    """Any thread may use it. A tokenizer is large, so adapters with equal files share theirs."""

    def __init__(
        self, folder: Path, base: TextEncoder, defaults: GenerationDefaults, context: ContextLimits
    ) -> None:
        self._folder = folder
        self.base = base
        self.defaults = defaults
        self.context = context
        self._encoders: WeakValueDictionary[bytes, TextEncoder] = WeakValueDictionary()
        self._replies: WeakValueDictionary[tuple[bytes, str, int], ReplyFactory] = WeakValueDictionary()

    def encoder_of(self, adapter: Path) -> TextEncoder:
        base = self.base
        if (digest := digest_processor(adapter)) is None:
            return base
        if (text := self._encoders.get(digest)) is None:
            processor = adapt_processor(base.processor, self._folder, adapter, sees=base.sees)
            text = TextEncoder(processor, base.context_tokens, sees=base.sees, digest=digest)
            self._encoders[digest] = text
        return text

    def count_own_tokens(self, text: TextEncoder) -> int:
        """The size of an adapter's tokenizer if that has grown, else 0."""
        return size if (size := len(text.tokenizer)) > len(self.base.tokenizer) else 0

    def defaults_of(self, adapter: Path, text: TextEncoder) -> GenerationDefaults:
        defaults, end = self.defaults, text.tokenizer.eos_token_id
        if is_configured := has_generation_config(adapter):
            defaults = read_defaults(adapter, {"eos_token_id": list(defaults.end_tokens)})
        # Trainers teach the tokenizer's end token, and often save no generation config, or the base's.
        is_taught = not is_configured and (adapter / "tokenizer_config.json").exists()
        if end is not None and (is_taught or end != self.base.tokenizer.eos_token_id):
            defaults = replace(defaults, end_tokens=defaults.end_tokens | {end})
        return defaults

    def replies_for(self, defaults: GenerationDefaults, text: TextEncoder, logit_count: int) -> ReplyFactory:
        key = (text.digest, repr(defaults), logit_count)
        if (replies := self._replies.get(key)) is None:
            replies = self._replies[key] = ReplyFactory(
                defaults,
                text.tokenizer,
                self.context.reply_tokens,
                logit_count,
                separate_prompt=self.context.separate_prompt,
            )
        return replies
