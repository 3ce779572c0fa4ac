"""From logits to events: how a request's tokens are chosen, and how they are told to its client."""

import json
import math
from dataclasses import replace
from typing import Any

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.requests import GenerationRequest
from handrail.core.runtime import Call
from handrail.inputs.generation import continued_text, needs_template
from handrail.worker.runtimes.generate.replies.budget import ReasoningBudget
from handrail.worker.runtimes.generate.replies.constraints import Constraints
from handrail.worker.runtimes.generate.replies.defaults import GenerationDefaults
from handrail.worker.runtimes.generate.replies.formats import ToolFormat, format_of, template_of
from handrail.worker.runtimes.generate.replies.logprobs import PromptScorer, Scorer
from handrail.worker.runtimes.generate.replies.output_parser import OutputParser
from handrail.worker.runtimes.generate.replies.reasoning import THINK_TAGS, Thinking, ThinkingMarkers
from handrail.worker.runtimes.generate.replies.reply import DecodingRules, ReplyStream
from handrail.worker.runtimes.generate.replies.stops import read_stops
from handrail.worker.runtimes.generate.replies.template_parser import (
    CALLS,
    TemplateParser,
    load_family_template,
    load_own_template,
)
from handrail.worker.runtimes.generate.replies.text import Detokeniser
from handrail.worker.runtimes.generate.replies.tools import ToolSet, tool_set_for
from handrail.worker.runtimes.generate.replies.vocabulary import Vocabulary

_THINKING_CONTEXT_TOKENS = 24  # holds a marker and its line breaks, even at a token a byte


class ReplyFactory:
    """Any thread may use it.

    With `separate_prompt`, an encoder reads the prompt, and the reply does not continue it.
    """

    def __init__(
        self,
        defaults: GenerationDefaults,
        tokenizer: Any,
        context_tokens: int,
        logit_count: int,
        *,
        separate_prompt: bool = False,
    ) -> None:
        self._defaults = defaults
        self._vocabulary = Vocabulary(tokenizer)
        self._logit_count = logit_count
        self._tokenizer = tokenizer
        self._own_template = load_own_template(tokenizer)
        self._constraints = Constraints(tokenizer, self._vocabulary, self._defaults.end_tokens)
        self._context_tokens = context_tokens
        self._separate_prompt = separate_prompt

    def open(self, call: Call, request: GenerationRequest, prompt: list[int]) -> ReplyStream:
        """Refuses what cannot be honoured, and does the slow work that must not hold up a step."""
        self._check(request)
        request = replace(request, stop=(*request.stop, *self._defaults.stop_strings))
        context = [] if self._separate_prompt else prompt
        template = template_of(self._tokenizer, has_tools=request.tools is not None)
        own_reads_calls = self._own_template is not None and CALLS in self._own_template.fields
        tool_set = tool_set_for(request, template, has_own_parser=own_reads_calls)
        is_constrained = request.grammar is not None or (tool_set is not None and tool_set.enforced)
        if is_constrained and request.ignore_eos:
            raise HandrailError("ignore_eos cannot be honoured under a grammar, which ends the reply itself.")
        response_template, markers = self._choose_reading(
            request, format_of(template), tool_set, is_constrained=is_constrained
        )
        thinking = self._thinking(request, context, template, markers, is_constrained=is_constrained)
        stops = read_stops(request, self._vocabulary.special_ids)
        constraint = None
        if is_constrained:
            constraint = self._constraints.compile(request.grammar, tool_set, thinking, markers, stops.tokens)
        rules = DecodingRules(
            *self._defaults.sampler(request.sampling),
            constraint,
            ReasoningBudget(request.reasoning_budget, self._tokenizer),
            frozenset() if request.ignore_eos else self._defaults.end_tokens,
            stops.tokens,
            self._defaults.token_limit(request.max_new_tokens, len(context), self._context_tokens),
            generates=request.max_new_tokens != 0,
        )
        # After a template's "Assistant:" comes a space that is no part of the answer.
        begins_message = isinstance(request.prompt, tuple) and not continued_text(request)
        drops_space = begins_message and not request.echo_prompt
        text = Detokeniser(self._vocabulary, context, drops_space=drops_space, verbatim=is_constrained)
        echo = self._echo(request, prompt)
        scorer = Scorer(self._vocabulary, rules.end_tokens | stops.tokens, request.top_tokens or 0)
        parser: OutputParser | TemplateParser
        if response_template is None:
            parser = OutputParser(
                request, text, echo, thinking, tool_set, stops, self._vocabulary.special_ids
            )
        else:
            parser = TemplateParser(
                response_template,
                self._vocabulary.spell(context),
                text,
                echo,
                tool_set,
                stops,
                self._vocabulary,
                separates=request.separate_reasoning,
                verbatim=request.grammar is not None,
            )
        return ReplyStream(
            call,
            len(prompt),
            rules,
            parser,
            None if request.top_tokens is None else scorer,
            PromptScorer(scorer, Detokeniser(self._vocabulary), prompt) if request.score_prompt else None,
        )

    def _choose_reading(
        self,
        request: GenerationRequest,
        form: ToolFormat | None,
        tool_set: ToolSet | None,
        *,
        is_constrained: bool,
    ) -> tuple[Any, ThinkingMarkers]:
        """The response template, if `OutputParser` will not do, and the markers for a grammar.

        A grammar writes the family's format, which the checkpoint's own template need not read.
        """
        if not isinstance(request.prompt, tuple) or not (request.separate_reasoning or tool_set):
            return None, THINK_TAGS
        own = self._own_template
        if own is not None and not is_constrained and (tool_set is None or CALLS in own.fields):
            return own, THINK_TAGS
        if form is None or form.response_template is None:
            return None, THINK_TAGS
        if form.around_name is None and (tool_set is None or is_constrained):
            return None, THINK_TAGS
        markers = replace(form.thinking, answer_head="") if continued_text(request) else form.thinking
        return load_family_template(form), markers

    def _thinking(
        self,
        request: GenerationRequest,
        context: list[int],
        template: str,
        markers: ThinkingMarkers,
        *,
        is_constrained: bool,
    ) -> Thinking:
        """Where the reply starts. OVER also stands for a request to which thinking is text like any other."""
        is_chat = isinstance(request.prompt, tuple)
        if not (request.separate_reasoning or (is_chat and (request.grammar or request.tools))):
            return Thinking.OVER
        if (start := continued_text(request)).strip():
            return Thinking.within(start)
        state = Thinking.after(self._vocabulary.spell(context[-_THINKING_CONTEXT_TOKENS:]), markers)
        if state is Thinking.POSSIBLE and is_constrained:
            # A grammar leaves room for thinking only if the model is known to think.
            arguments = json.loads(request.template_arguments_json)
            is_off = arguments.get("enable_thinking", request.reasoning_effort != "none") is False
            return state if is_chat and markers.close in template and not is_off else Thinking.OVER
        return state

    def _check(self, request: GenerationRequest) -> None:
        biases = request.sampling.logit_bias or {}
        for name, tokens in (("logit_bias", biases), ("stop_token_ids", request.stop_token_ids)):
            if strays := [token for token in tokens if not 0 <= token < self._logit_count]:
                ids = f"this model's ids run from 0 to {self._logit_count - 1}"
                raise HandrailError(f"{name} names the token {strays[0]}, but {ids}.")
        for token, bias in biases.items():
            if not math.isfinite(bias):
                raise HandrailError(f"logit_bias must be finite, but is {bias} for the token {token}.")
        if not isinstance(request.prompt, tuple) and needs_template(request):
            options = "Template arguments, continue_final_message and add_generation_prompt"
            raise HandrailError(f"{options} need a chat; other prompts do not go through the template.")
        if request.score_prompt and self._separate_prompt:
            message = "An encoder-decoder model gives no log-probabilities for its prompt."
            raise HandrailError(message, ErrorCode.UNSUPPORTED)

    def _echo(self, request: GenerationRequest, prompt: list[int]) -> str:
        if not request.echo_prompt:
            return ""
        if isinstance(request.prompt, str):
            return request.prompt
        # A character that the prompt leaves open comes with the reply, which may complete it.
        return "".join(map(Detokeniser(self._vocabulary).push, prompt))
