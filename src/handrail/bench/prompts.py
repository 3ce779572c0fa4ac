"""Prompts that no cache has seen, in this run or an earlier one."""

import random

from handrail.bench.options import DEFAULT_PROMPT_TOKENS

# Each is one token in the usual vocabularies, so a prompt has a known length with no tokenizer.
_VOCABULARY = """
    air answer area art back bank bed big black blue board body book box boy business call car care case
    change child city class cold color country course cut dark day deep design dog door early earth end eye
    face fact family far field figure film fire fish floor food foot force form free friend game girl good
    great green ground group hand hard head heart high home horse hour house idea job key kind king land
    large law level life light line list long love low man map market mind money month morning music name
    new night north number office old open order page paper park part people place plan plant play point
    power problem question red river road rock room school sea side small song sound south space star state
    story street sun table team time town tree voice wall water week white wind word work world year young
"""
_WORDS = _VOCABULARY.split()
_SERIAL_WORDS = 5


class PromptGenerator:
    def __init__(self, tokens: int | None) -> None:
        self._tokens = tokens or DEFAULT_PROMPT_TOKENS
        self._first_serial = random.randrange(len(_WORDS) ** _SERIAL_WORDS)

    def text(self, number: int) -> str:
        """It opens with its serial number, lowest digit first, so that even prefixes differ."""
        serial = self._first_serial + number
        words = [_WORDS[serial // len(_WORDS) ** place % len(_WORDS)] for place in range(_SERIAL_WORDS)]
        words += random.choices(_WORDS, k=max(0, self._tokens - _SERIAL_WORDS))
        return " ".join(words[: self._tokens])
