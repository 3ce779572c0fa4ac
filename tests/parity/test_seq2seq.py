"""Encoder-decoders on the engine against transformers, on tiny random models."""

import json
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing

import pytest
import torch
import transformers as hf

from handrail.core.errors import HandrailError
from handrail.core.owner import Owner
from handrail.core.requests import HandlerRequest
from handrail.core.specs import Weights
from handrail.engine.ops import choose_ops
from handrail.engine.pausing import Pausable, pause
from handrail.engine.seq2seq import Seq2SeqEngine
from tests.support.pipelines import WORDS, load, send

TOKENS = {"vocab_size": 90, "pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 2}
BART = {
    **{f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")},
    "d_model": 24,
    "encoder_ffn_dim": 40,
    "decoder_ffn_dim": 56,
    "init_std": 0.3,
    **TOKENS,
}
T5 = {"d_model": 24, "d_kv": 8, "d_ff": 40, "num_layers": 2, "num_heads": 2, **TOKENS}
T5 |= {"relative_attention_max_distance": 20, "relative_attention_num_buckets": 16}
WHISPER = {**BART, "num_mel_bins": 8, "max_source_positions": 70, "bos_token_id": 1}
CONFIGS = {
    "bart": hf.BartConfig(**BART),
    "mbart": hf.MBartConfig(**BART, scale_embedding=True),
    "marian": hf.MarianConfig(**BART, scale_embedding=True, activation_function="swish"),
    "pegasus": hf.PegasusConfig(**BART, scale_embedding=True, activation_function="relu"),
    "t5": hf.T5Config(**T5),
    "flan": hf.T5Config(**T5, feed_forward_proj="gated-gelu", tie_word_embeddings=False),
    "mt5": hf.MT5Config(**T5),
    "whisper": hf.WhisperConfig(**WHISPER, begin_suppress_tokens=None),
}
SCORED = {"return_dict_in_generate": True, "output_logits": True}


def make_model(name):
    torch.manual_seed(0)
    auto = hf.AutoModelForSpeechSeq2Seq if name == "whisper" else hf.AutoModelForSeq2SeqLM
    model = auto.from_config(CONFIGS[name]).eval().requires_grad_(False)
    for key, tensor in model.state_dict().items():
        if "bias" in key or "norm" in key:
            tensor.add_(torch.randn_like(tensor) / 5)
    return model


def make_inputs(model, lengths):
    if model.main_input_name == "input_features":
        return {"input_features": torch.randn(len(lengths), 8, 140)}
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": torch.randint(3, 90, mask.shape) * mask, "attention_mask": mask}


def make_engine(model, weights=Weights.EXACT):
    return Seq2SeqEngine(model, choose_ops(weights, "cpu"))


@pytest.mark.parametrize("name", CONFIGS)
def test_beams_that_cross_blocks_equal_transformers(name):
    model = make_model(name)
    arguments = make_inputs(model, [45, 3]) | SCORED | {"num_beams": 3, "no_repeat_ngram_size": 2}
    arguments |= {"min_new_tokens": 36, "max_new_tokens": 38}
    actual = make_engine(model).stand_in(model).generate(**arguments)
    expected = model.generate(**arguments)
    assert actual.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(actual.logits, expected.logits, atol=1e-3, rtol=1e-3)


def test_a_sequence_outgrows_its_cache(monkeypatch):
    monkeypatch.setattr("handrail.engine.seq2seq.beams._LEAST_TOKENS", 4)
    model = make_model("t5")
    arguments = make_inputs(model, [5]) | SCORED | {"min_new_tokens": 40, "max_new_tokens": 40}
    actual = make_engine(model).stand_in(model).generate(**arguments)
    torch.testing.assert_close(actual.logits, model.generate(**arguments).logits, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("weights", Weights)
def test_calls_share_steps_and_each_gets_the_bits_that_it_gets_alone(weights):
    model = make_model("bart")
    engine, sizes = make_engine(model, weights), []
    calls = [
        make_inputs(model, lengths) | SCORED | {"num_beams": beams, "min_new_tokens": 5, "max_new_tokens": 5}
        for lengths, beams in (([40], 1), ([7, 2], 2), ([1], 3))
    ]
    alone = [torch.stack(engine.stand_in(model).generate(**call).logits) for call in calls]
    decode = engine.network.decode
    engine.network.decode = lambda inputs: sizes.append(len(inputs)) or decode(inputs)
    together = run_together(engine, model, [(Owner(request=at), call) for at, call in enumerate(calls)])
    assert sizes == [3] * 5
    assert all(torch.equal(torch.stack(together[at].logits), logits) for at, logits in enumerate(alone))
    with ThreadPoolExecutor(3) as pool:
        threaded = pool.map(lambda call: torch.stack(engine.stand_in(model).generate(**call).logits), calls)
    assert all(map(torch.equal, threaded, alone))
    exact = make_engine(model).stand_in(model).generate(**calls[0]).logits[0]
    assert torch.cosine_similarity(alone[0][0], exact) > (0.8 if "4" in weights.value else 0.99)


@torch.no_grad()
def run_together(engine, model, calls):
    """Their results by number, in the order in which they end."""

    def wait(future: Future):
        while not future.done():
            pause()

    searches = {
        at: Pausable(lambda owner=owner, call=call: engine.stand_in_for(model, owner, wait).generate(**call))
        for at, (owner, call) in enumerate(calls)
    }
    results = {}
    while len(results) < len(calls):
        for at, search in searches.items():
            if at not in results and (result := search.advance(lambda: True)) is not None:
                results[at] = result
        engine.step()
    return results


def test_a_request_with_many_sources_does_not_hold_up_a_later_one():
    model = make_model("t5")
    long, short = (make_inputs(model, lengths) | {"max_new_tokens": 1} for lengths in ([600] * 8, [600]))
    order = run_together(make_engine(model), model, [(Owner(request=0), long), (Owner(request=1), short)])
    assert list(order) == [1, 0]


def test_a_pipeline_bounds_its_sources_and_the_beams_of_a_search(tmp_path):
    for part in (make_model("mt5"), hf.BertTokenizer(vocab=WORDS)):  # neither has a limit
        part.save_pretrained(tmp_path)
    with closing(load(tmp_path, "summarization")) as runtime:
        network, rows = runtime._loaded.model.generate._engine.network, []
        decode = network.decode
        network.decode = lambda inputs: rows.extend(len(one.spans) for one in inputs) or decode(inputs)

        def summarize(texts, **options):
            return send(runtime, HandlerRequest(json.dumps({"inputs": texts, **options}).encode()))

        runtime._loaded.model.generation_config.eos_token_id = list(range(1, 90, 3))  # so it ends soon
        summarize(["a b"] * 3, num_beams=8, max_length=500, early_stopping=True)
        assert set(rows) == {16, 8}
        with pytest.raises(HandrailError, match="at most 8192"):
            summarize("a " * 9000)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"output_attentions": True}, "output_attentions"),
        ({"attention_mask": torch.tensor([[0, 1, 1]])}, "padding"),
        ({"decoder_attention_mask": torch.tensor([[0]])}, "padding"),
        ({"input_ids": torch.ones(1, 1025).long(), "attention_mask": None}, "1025 tokens"),
    ],
)
def test_what_would_differ_is_refused(arguments, named):
    model = make_model("bart")
    with pytest.raises(HandrailError, match=named):
        make_engine(model).stand_in(model).generate(**make_inputs(model, [3]) | arguments, max_new_tokens=2)
