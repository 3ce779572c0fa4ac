"""Packed encoders against transformers."""

import gc
import weakref
from contextlib import nullcontext

import pytest
import torch
import transformers
from transformers.models.bert import modeling_bert

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.specs import Weights
from handrail.engine.encoders import build_encoder
from handrail.engine.encoders.texts import call_padded
from handrail.engine.ops import _kernels
from handrail.engine.ops.native import NativeOps
from tests.support.architectures import VOCABULARY, tiny_encoder
from tests.support.engines import make_ops

LENGTHS = [37, 1, 150, 5]  # past a window, a block of keys, a chunk of them and the reach of a bias
PASSAGES = [
    "Hi",
    "Where does the river meet the sea?",
    "Invoice 4471-B: 12 crates at $38.50, due on 3 March.",
    "The ferry leaves at dawn, crosses the strait and waits for the tide before it returns. " * 4,
]
TEXT_MODELS = [
    ("bert", {}),
    ("distilbert", {}),
    ("xlm-roberta", {}),
    ("electra", {}),
    ("albert", {}),
    ("mpnet", {}),
    ("modernbert", {}),
    ("t5", {}),
    ("clip_text_model", {"max_position_embeddings": 160}),
    (
        "qwen3",
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 40}},
    ),
    ("llama", {"is_causal": False}),
    ("gemma3_text", {}),
    ("gemma3_text", {"use_bidirectional_attention": True}),
]

pytestmark = pytest.mark.usefixtures("inference")


@pytest.fixture
def inference():
    with torch.inference_mode():
        yield


def make_texts(lengths=LENGTHS):
    torch.manual_seed(1)
    return torch.randint(VOCABULARY, [sum(lengths)]).split(lengths)


def pad(texts, side="right"):
    ids, mask = (
        torch.nn.utils.rnn.pad_sequence(one, batch_first=True, padding_side=side)
        for one in (texts, [*map(torch.ones_like, texts)])
    )
    return {"input_ids": ids, "attention_mask": mask}


def encode(encoder, texts):
    return encoder.encode(torch.cat(texts), [*map(len, texts)])


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize(("name", "options"), TEXT_MODELS)
def test_texts_get_the_models_own_states_and_the_same_bits_in_any_step(name, options):
    model, texts = tiny_encoder(name, **options), make_texts()
    encoder = build_encoder(model, make_ops("native"))
    together = encode(encoder, texts)
    assert (encoder.text_call is call_padded) == (name == "clip_text_model")  # it counts a step as one text
    assert_close(together, torch.cat([model(text[None])[0][0] for text in texts]))
    assert torch.equal(together, torch.cat([encode(encoder, [text]) for text in texts]))
    padded = pad(texts)
    assert torch.equal(together, encoder.model(**padded)[0][padded["attention_mask"].bool()])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("vit", {}),
        ("dinov2", {"out_features": None, "out_indices": None}),
        ("clip", {}),
        ("siglip", {"text_config": {"projection_size": 64}}),
    ],
)
def test_pictures_get_the_models_own_results_and_the_same_bits_in_any_step(name, options):
    model = tiny_encoder(name, pixels=32, **options)
    stand_in, pixels = build_encoder(model, make_ops("native")).model, torch.randn(3, 3, 32, 32)
    plain, packed = (getattr(one, "get_image_features", one) for one in (model, stand_in))
    together = packed(pixel_values=pixels)
    assert_close(dict(together), dict(plain(pixel_values=pixels)))
    assert torch.equal(together.pooler_output[1:2], packed(pixel_values=pixels[1:2]).pooler_output)
    if plain is not model:
        texts = pad(make_texts([9, 9]))
        assert_close(*(one(**texts, pixel_values=pixels).logits_per_image for one in (stand_in, model)))


@pytest.mark.parametrize(
    ("name", "attention", "refused"),
    [
        ("bert", "sdpa", []),
        ("bert", "eager", ["empty"]),
        ("modernbert", "sdpa", ["left", "holes"]),
        ("modernbert", "eager", ["right", "left", "holes", "empty"]),  # all pad beyond its window
        ("mpnet", "eager", ["left", "holes", "empty"]),
        ("qwen3", "sdpa", ["holes"]),
        ("qwen3", "eager", ["left", "holes", "empty"]),
    ],
)
def test_padding_gets_the_models_own_states_if_asked_or_is_refused(name, attention, refused):
    model, padded = tiny_encoder(name), pad(make_texts())
    model.set_attn_implementation(attention)
    encoder, mask = build_encoder(model, make_ops("native")), padded["attention_mask"]
    holes, empty = mask.index_fill(1, torch.tensor([2, 3]), 0), mask.index_fill(0, torch.tensor(1), 0)
    for kind, own in {"right": mask, "left": mask.flip(1), "holes": holes, "empty": empty}.items():
        arguments = padded | {"attention_mask": own}
        with pytest.raises(HandrailError, match="padding") if kind in refused else nullcontext():
            assert_close(encoder.call(arguments, computes_padding=True)[0], model(**arguments)[0])


@pytest.mark.parametrize("instruction_set", _kernels.instruction_sets())
def test_every_format_is_near_the_model_and_the_same_in_any_step(instruction_set):
    model, texts = tiny_encoder("mpnet", num_hidden_layers=1), make_texts()
    expected = torch.cat([model(text[None])[0][0] for text in texts])
    least = {"exact": 0.999999, "auto": 0.99999, "int8": 0.999, "int4": 0.95, "nf4": 0.95}
    for weights in Weights:
        encoder = build_encoder(model, NativeOps(weights, instruction_set, 2))
        together = encode(encoder, texts)
        assert torch.cosine_similarity(together, expected).min() > least[weights.value]
        assert torch.equal(together[38:188], encode(encoder, texts[2:3]))


def test_any_number_of_threads_share_out_a_large_step_with_the_same_result():
    """It has more rows than have memory at once."""
    model, texts = tiny_encoder("gemma3_text"), make_texts([*range(1, 70), 150])
    ops = (NativeOps(Weights.INT8, _kernels.instruction_sets()[0], threads) for threads in (1, 2, 5))
    first, *others = (build_encoder(model, one) for one in ops)
    alone = torch.cat([encode(first, [text]) for text in texts])
    assert all(torch.equal(encode(encoder, texts), alone) for encoder in (first, *others))


def test_a_real_model_keeps_its_embeddings_in_eight_bits():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tokenizer = (
        one.from_pretrained(name) for one in (transformers.AutoModel, transformers.AutoTokenizer)
    )
    padded = tokenizer(PASSAGES, padding=True, return_tensors="pt")
    expected = (model(**padded)[0] * padded["attention_mask"][..., None]).sum(1)
    sets = _kernels.instruction_sets()
    rounding = {sets[0]} | ({"avx2"} & set(sets))  # with VNNI and without, int8 has two layouts
    cases = [(Weights.AUTO, sets[0], 0.99999), *((Weights.INT8, one, 0.999) for one in rounding)]
    for weights, instruction_set, least in cases:
        encoder = build_encoder(model, NativeOps(weights, instruction_set, 2))
        assert torch.cosine_similarity(encoder.model(**padded)[0].sum(1), expected).min() > least
    stages = encoder.stacks[0].program.program.stages
    assert len(stages) == 1 + 6 * 7  # its input; then four products, attention and two norms for each layer


def test_a_head_runs_on_the_stand_in_and_the_models_matrices_can_be_freed():
    model = tiny_encoder("bert", auto=transformers.AutoModelForSequenceClassification)
    padded = pad(make_texts())
    padded["token_type_ids"] = padded["input_ids"] % 2
    expected, stand_in = model(**padded).logits, build_encoder(model, make_ops("native")).model
    assert torch.equal(model(**padded).logits, expected)
    layers = [one for one in model.modules() if isinstance(one, torch.nn.Linear)]
    matrices = [weakref.ref(one.weight.untyped_storage()) for one in layers]
    del model, layers
    gc.collect()
    assert not any(one() for one in matrices)
    assert_close(logits := stand_in(**padded).logits, expected)
    assert torch.equal(stand_in(**{name: one[:1, :37] for name, one in padded.items()}).logits, logits[:1])


def test_a_call_that_was_not_traced_is_refused():
    stand_in, ids = (
        build_encoder(tiny_encoder("gemma3_text"), make_ops("native")).model,
        torch.arange(4)[None],
    )
    for options, reason in [
        ({"output_hidden_states": True}, "output hidden states"),
        ({"attention_mask": torch.ones(1, 1, 4, 4)}, "attention_mask"),
        ({"attention_mask": torch.tensor([[1, 0, 1, 1]])}, "padding between tokens"),
        ({"position_ids": ids % 2}, "start again"),
        ({"use_cache": True}, "cache"),
        ({"is_causal": False}, "is_causal"),
    ]:
        with pytest.raises(HandrailError, match=reason) as caught:
            stand_in(ids, **options)
        assert caught.value.code is ErrorCode.UNSUPPORTED


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "longest beside it"),
        ("beit", {"pixels": 32, "out_features": None, "out_indices": None}, "'resolution'"),
    ],
)
def test_a_model_that_would_fail_only_at_other_sizes_is_refused_at_load(name, options, reason):
    with pytest.raises(HandrailError, match=reason):
        build_encoder(tiny_encoder(name, **options), make_ops("native"))


def test_a_mask_token_changes_no_other_text(monkeypatch):
    """ESM scales a text's embeddings by its share of them."""
    model, forward, texts = tiny_encoder("bert"), modeling_bert.BertEmbeddings.forward, make_texts([4, 5])
    model.config.mask_token_id = texts[0][1] = 4

    def scaled(module, input_ids, **options):
        return forward(module, input_ids, **options) * (1 + (input_ids == 4).sum(1)[:, None, None])

    monkeypatch.setattr(modeling_bert.BertEmbeddings, "forward", scaled)
    together = encode(build_encoder(model, make_ops("native")), texts)
    assert_close(together[4:], model(texts[1][None])[0][0])


@pytest.mark.parametrize(
    ("part", "change", "reason"),
    [
        ("BertIntermediate", lambda x: x + x.roll(1, 1), "mixes tokens"),
        ("BertIntermediate", lambda x: x * (1 + (x.shape[1] == 2)), "something else than its trace"),
        ("BertEmbeddings", lambda x: x + x.mean(1, keepdim=True), "beside padding"),
    ],
)
def test_a_model_that_packing_would_change_is_refused(part, change, reason, monkeypatch):
    forward = (kind := getattr(modeling_bert, part)).forward
    monkeypatch.setattr(kind, "forward", lambda *args, **kwargs: change(forward(*args, **kwargs)))
    with pytest.raises(HandrailError, match=reason) as caught:
        build_encoder(tiny_encoder("bert"), make_ops("native"))
    assert caught.value.code is ErrorCode.UNSUPPORTED
