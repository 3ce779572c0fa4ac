"""A tokenizer that is built on the spot, for machines with no network."""

import itertools
import string

import tokenizers
import transformers

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SPACE = "Ġ"  # as byte-level vocabularies write it


def make_tokenizer(size: int = 512) -> transformers.TokenizersBackend:
    """The special tokens, every byte, then " a", " b" ... " aa", " ab" ... until there are `size` tokens."""
    letters = string.ascii_lowercase
    words = (
        _SPACE + "".join(word)
        for length in itertools.count(1)
        for word in itertools.product(letters, repeat=length)
    )
    tokens = [*SPECIAL_TOKENS, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    merges = [(word[:-1], word[-1]) for word in itertools.islice(words, size - len(tokens))]
    tokens += map("".join, merges)
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({token: index for index, token in enumerate(tokens)}, merges)
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL_TOKENS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<|endoftext|>",
        eos_token="<|im_end|>",
        chat_template=CHAT_TEMPLATE,
    )
