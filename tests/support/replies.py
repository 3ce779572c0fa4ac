"""Drives a reply with no model: the logits are scripted."""

import functools
from pathlib import Path

import tokenizers
import torch
import transformers

from handrail.core import events
from handrail.core.events import Failure
from handrail.core.runtime import Call
from handrail.protocols.generation.blocks import extend
from handrail.worker.runtimes.generate.replies import ReplyFactory
from handrail.worker.runtimes.generate.replies.defaults import read_defaults

NO_FOLDER = Path("no-such-folder")
PADDING = 37  # logits beyond the tokenizer's vocabulary


@functools.cache
def sentencepiece_tokenizer():
    """As Llama 2's: it falls back on bytes, and drops the space that begins a text."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*"▁abcdeko세", "▁a", "▁o", "▁ok"]
    merges = [("▁", "a"), ("▁", "o"), ("▁o", "k")]
    return transformers.LlamaTokenizer({piece: token for token, piece in enumerate(pieces)}, merges)


@functools.cache
def wordpiece_tokenizer():
    pieces = ["[UNK]", "[SEP]", "one", "two", "##s"]
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece({p: i for i, p in enumerate(pieces)}))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.decoder = tokenizers.decoders.WordPiece()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="[SEP]")


class Heard(list):
    """The events of one call."""

    def open(self, replies, request, prompt):
        call = Call(1, request, lambda frame: self.append(frame.content))
        reply = replies.open(call, request, list(prompt))
        reply.begin()
        return reply

    def of(self, kind):
        return [event for event in self if isinstance(event, kind)]

    @property
    def text(self):
        return "".join(event.text for event in self.of(events.Text))

    @property
    def reasoning(self):
        return "".join(event.text for event in self.of(events.Reasoning))

    @property
    def calls(self):
        return [(call.name, call.arguments_json) for call in self.whole_calls]

    @property
    def whole_calls(self):
        blocks = []
        for event in self:
            extend(blocks, event)
        return tuple(events.ToolCall(block.call_id, block.name, block.text) for block in blocks if block.name)

    @property
    def failure(self):
        return self[-1] if isinstance(self[-1], Failure) else None


class ScriptedModel:
    def __init__(self, tokenizer, *, ends=None, folder=NO_FOLDER, context_tokens=400, **options):
        self.tokenizer = tokenizer
        self.width = len(tokenizer) + PADDING
        config = {"eos_token_id": ends or tokenizer.eos_token_id}
        defaults = read_defaults(folder, config)
        self.replies = ReplyFactory(defaults, tokenizer, context_tokens, self.width, **options)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False) if isinstance(text, str) else text

    def answer(self, request, script, prompt=None):
        """The model prefers each token of the script in turn, then the end token, then a fixed ranking."""
        script = iter(self.encode(script))
        ranking = torch.rand(self.width, generator=torch.Generator().manual_seed(0))
        ranking[self.tokenizer.eos_token_id] = 2.0

        def next_logits(_history):
            logits = ranking.clone()
            logits[next(script, self.tokenizer.eos_token_id)] = 30.0
            return logits

        return self.run(request, next_logits, prompt)

    def run(self, request, next_logits, prompt=None):
        heard, history = Heard(), list(self.encode(request.prompt if prompt is None else prompt))
        reply = heard.open(self.replies, request, history)
        while not reply.call.ended:
            history.append(reply.choose(next_logits(history), history))
            reply.push(history[-1])
        return heard
