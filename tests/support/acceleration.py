"""An accelerator inside the test's own process, beside the `generate` that it replaces."""

import itertools
import sys
from contextlib import contextmanager

import torch
import transformers

from handrail.core.specs import Acceleration, EngineOptions, Weights
from handrail.patches.accelerate.install import Accelerator
from handrail.patches.aliases import classes_defined_in
from handrail.patches.scopes import Scopes
from handrail.patches.user_code_lock import UserCodeLock

PROMPT = torch.tensor([[5, 17, 33, 8, 61, 40, 12]])
NEW_TOKENS = {"max_new_tokens": 12}


class Bench:
    """Also the front, which is told where each call ran."""

    def __init__(self, monkeypatch, weights=Weights.EXACT, *, overlaps=False, **options):
        self.places = []
        self.code_lock = UserCodeLock()
        self.scopes = Scopes()
        options = EngineOptions(weights, **options)
        self.accelerator = Accelerator(Acceleration(options, overlaps), self, self.code_lock, self.scopes)
        self._monkeypatch = monkeypatch
        self._original = transformers.GenerationMixin.generate
        self._replaced = [(transformers.GenerationMixin, "generate", self._original)]
        # Setting each to itself makes pytest undo the patches.
        monkeypatch.setattr(transformers.GenerationMixin, "generate", self._original)
        monkeypatch.setattr(transformers.PreTrainedModel, "_apply", torch.nn.Module._apply)
        for module in (transformers.generation.utils, transformers.modeling_utils):
            self.accelerator.patch(module)

    def watch(self, *kinds):
        """Patches the modules of these classes too, as their import would."""
        for module in {sys.modules[kind.__module__] for kind in kinds}:
            for kind, name in itertools.product(
                classes_defined_in(module), ("forward", "generate", "encode")
            ):
                if name in vars(kind):
                    self._replaced.append((kind, name, vars(kind)[name]))
                    self._monkeypatch.setattr(kind, name, vars(kind)[name])
            self.accelerator.patch(module)

    def tell(self, notice):
        self.places.append("engine" if notice.on_engine else "transformers")

    @contextmanager
    def unpatched(self):
        with self._monkeypatch.context() as patches:
            for original in self._replaced:
                patches.setattr(*original)
            yield

    def agree(self, call, place="engine"):
        """`call` gives the same with and without the accelerator, and leaves the same random state."""
        self.places.clear()
        torch.manual_seed(7)
        found, state = call(), torch.get_rng_state()
        with self.unpatched():
            torch.manual_seed(7)
            expected = call()
        assert set(self.places) == {place}
        assert type(found) is type(expected)
        if isinstance(expected, torch.Tensor):
            torch.testing.assert_close(found, expected, rtol=0, atol=0)
            assert found.is_inference() == expected.is_inference()
        else:
            assert found == expected
        assert torch.equal(state, torch.get_rng_state())
        return found

    def generate(self, model, place="engine", **arguments):
        arguments = {"input_ids": PROMPT, **NEW_TOKENS, **arguments}
        return self.agree(lambda: model.generate(**arguments), place).tolist()


class Recorder:
    """A streamer."""

    def __init__(self):
        self.seen = []

    def put(self, tokens):
        self.seen.append(tokens.tolist())

    def end(self):
        self.seen.append("end")


def left_padded(*rows):
    width = max(map(len, rows))
    return {
        "input_ids": torch.tensor([[0] * (width - len(row)) + row for row in rows]),
        "attention_mask": torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows]),
    }


def spy(monkeypatch, owner, name):
    """Returns a list that gains the arguments and the result of each call."""
    calls, real = [], getattr(owner, name)

    def spying(*arguments, **options):
        result = real(*arguments, **options)
        calls.append((arguments, result))
        return result

    monkeypatch.setattr(owner, name, spying)
    return calls
