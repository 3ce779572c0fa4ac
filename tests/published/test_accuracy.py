"""Published checkpoints that are too costly for every run. `make test-published` runs these."""

from pydoc_data.topics import topics

import pytest
import torch
import transformers

from handrail.core.specs import Weights
from handrail.engine.engine import Prompt
from handrail.engine.ops import _kernels
from handrail.engine.ops.native import NativeOps
from handrail.targets.hub.download import download_repository
from tests.support.checkpoints import greedy_reference, greedy_run
from tests.support.engines import engine_logits, load_engine, mean_divergence

pytestmark = pytest.mark.published

GRANITE, GPT2 = "ibm-granite/granite-4.0-350m", "openai-community/gpt2"
PROMPTS = ("The capital of France is", "def fibonacci(n):\n", topics["execmodel"][:400])


def load(repository):
    folder = download_repository(repository)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return folder, transformers.AutoTokenizer.from_pretrained(folder), model


@pytest.mark.parametrize("repository", [GRANITE, GPT2])
def test_exact_weights_give_the_greedy_tokens_of_transformers(repository):
    folder, tokenizer, model = load(repository)
    inputs = [tokenizer(prompt, return_tensors="pt") for prompt in PROMPTS]
    prompts = [Prompt(one["input_ids"][0].tolist()) for one in inputs]
    found = greedy_run(load_engine(folder, Weights.EXACT), prompts, 32)
    assert [tokens for tokens, _ in found] == [greedy_reference(model, one, 32)[0] for one in inputs]


@pytest.mark.parametrize(
    ("repository", "count"), [(GRANITE, 512), ("HuggingFaceTB/SmolLM2-1.7B-Instruct", 256)]
)
@torch.inference_mode()
def test_int8_is_close_in_both_its_layouts_despite_outlying_channels(repository, count):
    folder, tokenizer, model = load(repository)
    tokens = tokenizer.encode(topics["execmodel"][:4000])[:count]
    exact = model(torch.tensor([tokens])).logits[0]
    del model
    # These two have a scale for each 32 inputs, and the others rotate them. The fastest comes first.
    layouts = {name in ("avx2", "avx512"): name for name in reversed(_kernels.instruction_sets())}
    divergences = {}
    for name in layouts.values():
        logits = engine_logits(folder, NativeOps(Weights.INT8, name, torch.get_num_threads()), tokens)
        divergences[name] = mean_divergence(exact, logits)
        same = (logits.argmax(1) == exact.argmax(1)).float().mean()
        print(f"\n{repository}, {name}: mean KL {divergences[name]:.4f}, same top token {same:.1%}")
    assert all(0 < one < 0.01 for one in divergences.values()), divergences
