"""Under --accelerate, pixels and 4-bit models give what they do in transformers and bitsandbytes."""

from types import SimpleNamespace

import bitsandbytes
import peft
import pytest
import torch
import transformers

from handrail.core.requests import HandlerRequest
from handrail.core.runtime import Call
from handrail.core.specs import Weights
from handrail.engine.engine import Engine
from handrail.engine.models.decoder import Decoder
from handrail.engine.models.smolvlm import SmolVlmEncoder
from tests.support.acceleration import Bench, left_padded, spy
from tests.support.checkpoints import save_adapter, tiny_llava, tiny_llava_next, tiny_smolvlm

IMAGE = [98]
GRID_TOKENS = 16 + 4 * 9  # of a picture of 32 x 64 pixels


@pytest.fixture
def bench(monkeypatch):
    return Bench(monkeypatch)


def pixels(*shape):
    return torch.randn(*shape, 3, 32, 32, generator=torch.Generator().manual_seed(3))


@pytest.mark.parametrize("model_type", ["smolvlm", "idefics3"])
def test_a_batch_of_frames_with_padding_tiles(bench, model_type):
    tiles, masks = pixels(2, 3), torch.ones(2, 3, 32, 32, dtype=torch.long)
    tiles[1, 1:], masks[1, 1:] = 0, 0
    batch = left_padded([5, *([*IMAGE * 4, 7] * 3)], [6, *IMAGE * 4, 8])
    model, pictures = (
        tiny_smolvlm(model_type=model_type),
        {"pixel_values": tiles, "pixel_attention_mask": masks},
    )
    bench.generate(model, **batch, **pictures)
    bench.generate(model, **batch, **pictures, do_sample=True, num_return_sequences=2)
    bench.generate(model)
    masks[0, 0, 16:] = 0
    bench.generate(model, "transformers", **batch, **pictures)


def test_a_tile_whose_positions_transformers_rounds_takes_its_own_tower(bench):
    config = tiny_smolvlm().config
    config.vision_config.update({"image_size": 38, "patch_size": 1})
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    tile = torch.randn(1, 1, 3, 38, 38)
    bench.generate(model, **left_padded([5, *IMAGE * 19**2, 7]), pixel_values=tile)


def test_llava_even_after_transformers_has_left_its_hooks(bench):
    model, batch = tiny_llava(), left_padded([5, *IMAGE * 32, 7], [4, 4], [*IMAGE * 16, 9])
    for _ in range(2):
        bench.generate(model, **batch, pixel_values=pixels(3))
    bench.generate(model, "transformers", **batch, pixel_values=pixels(3), vision_feature_layer=1)


def test_llava_next_with_pictures_of_two_sizes(bench):
    model, sizes = tiny_llava_next(), torch.tensor([[32, 64], [64, 64]])
    batch = left_padded([5, *IMAGE * GRID_TOKENS, 7], [*IMAGE * (16 + 8 * 9), 9])
    tiles = pixels(2, 5)
    padded = bench.generate(model, **batch, pixel_values=tiles, image_sizes=sizes)
    stacked = torch.cat([tiles[0, :3], tiles[1]])
    assert bench.generate(model, **batch, pixel_values=stacked, image_sizes=sizes) == padded


@pytest.mark.parametrize("placeholders", [0, 3, 8])
def test_pixels_that_do_not_fit_the_prompt_raise_transformers_error(bench, placeholders):
    def call():
        with pytest.raises(ValueError, match="do not match") as caught:
            model.generate(
                **left_padded([5, *IMAGE * placeholders]), pixel_values=pixels(1, 1), max_new_tokens=1
            )
        return str(caught.value)

    model = tiny_smolvlm()
    bench.agree(call, "transformers")


def test_only_new_pixels_go_through_the_tower(bench, monkeypatch, tmp_path):
    encoded, tiles = spy(monkeypatch, SmolVlmEncoder, "__call__"), pixels(1, 3)
    model = save_adapter(tiny_smolvlm(), tmp_path, target_modules=["fc1"])

    def batches(question):
        encoded.clear()
        bench.generate(model, **left_padded([question, *IMAGE * 12, *range(40)]), pixel_values=tiles)
        return [len(arguments[1]) for arguments, _ in encoded]

    assert (batches(5), batches(6)) == ([3], [])
    tiles[0, 1, :, 8:] *= -3
    assert batches(6) == [1]
    with model.disable_adapter():
        assert batches(6) == [3]


def test_keys_share_neither_pixels_nor_blocks(bench, monkeypatch):
    encoded, added = spy(monkeypatch, SmolVlmEncoder, "__call__"), spy(monkeypatch, Engine, "add")
    model, batch = tiny_smolvlm(), left_padded(*[[5, *IMAGE * 4, *range(40)]] * 2)

    def tiles_and_cached_tokens(scope):
        encoded.clear()
        added.clear()
        bench.scopes.admit(scope, [])
        inputs = {**batch, "pixel_values": pixels(1, 1).repeat(2, 1, 1, 1, 1)}
        handler = SimpleNamespace(execute=lambda _: bench.generate(model, **inputs))
        bench.scopes.execute(handler, [Call(0, HandlerRequest(b""), print, scope)])
        return len(encoded), sum(sequence.skipped for _, sequence in added)

    # Even at first, the second row finds the rest of the block that the first has computed.
    assert list(map(tiles_and_cached_tokens, "aba")) == [(1, 31), (1, 31), (0, 64)]
    # The rows of a batch that mixes keys do not even share with each other.
    assert list(map(tiles_and_cached_tokens, [None, None])) == [(2, 0), (2, 0)]


def load_in_four_bits(folder, **options):
    text = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "head_dim": 16}
    tiny_llava_next(text=text, vision={"hidden_size": 64, "intermediate_size": 128}).save_pretrained(folder)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)
    model = transformers.LlavaNextForConditionalGeneration.from_pretrained(
        folder, quantization_config=config, device_map="cpu"
    )
    picture = {"pixel_values": pixels(1, 3), "image_sizes": torch.tensor([[32, 64]])}
    return model, {**left_padded([5, *IMAGE * GRID_TOKENS, 7]), **picture}


def four_bit_layers(model):
    return [module for module in model.modules() if isinstance(module, bitsandbytes.nn.Linear4bit)]


@pytest.mark.parametrize("twice", [False, True])
def test_four_bit_logits_agree_with_bitsandbytes_within_half_precision(monkeypatch, tmp_path, twice):
    bench = Bench(monkeypatch, Weights.AUTO, draft="none")  # so that each row of logits is for a token
    logits = spy(monkeypatch, Decoder, "logits")
    options = {"bnb_4bit_compute_dtype": torch.float16, "bnb_4bit_use_double_quant": twice}
    model, inputs = load_in_four_bits(tmp_path, **options)
    # The second time, bitsandbytes has rearranged its weights, as it does itself on a CPU with AVX-512.
    for is_rearranged in (False, True):
        logits.clear()
        tokens = model.generate(**inputs, max_new_tokens=8, eos_token_id=[], pad_token_id=0)
        for layer in four_bit_layers(model):
            layer.support_avx512bf16_for_cpu = False
        if not is_rearranged:
            whole = {**inputs, "input_ids": tokens[:, :-1], "attention_mask": None}
            expected = model(**whole).logits[0, -8:].detach()
            for layer in four_bit_layers(model):
                rearrange = bitsandbytes.functional._convert_weight_packed_for_cpu
                layer.weight.data, _ = rearrange(layer.weight.data, layer.weight.quant_state)
        error = (torch.cat([rows for _, rows in logits]) - expected).norm() / expected.norm()
        assert error < 4 * torch.finfo(torch.bfloat16 if is_rearranged else torch.float16).eps
    assert bench.places == ["engine", "engine"]


@pytest.mark.filterwarnings("ignore:Merge lora module to 4-bit")
def test_an_adapter_over_four_bits_and_merged_into_them(bench, tmp_path):
    model, inputs = load_in_four_bits(tmp_path)
    for layer in four_bit_layers(model):
        layer.support_avx512bf16_for_cpu = False  # that kernel rounds to bfloat16
    plain = bench.generate(model, **inputs)
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], lora_alpha=32, init_lora_weights=False)
    adapted = peft.get_peft_model(model, config).eval()
    assert bench.generate(adapted, **inputs) != plain
    merged = bench.generate(model := adapted.merge_and_unload(), **inputs)
    assert merged != plain
    model.model.language_model.layers[0].mlp.up_proj.weight.quant_state.absmax.data[5] *= 900
    assert bench.generate(model, **inputs) != merged
