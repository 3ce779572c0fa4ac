"""Under --accelerate, the engine follows whatever is done to a live model, or leaves it to transformers."""

import functools
import gc
import weakref
from types import SimpleNamespace

import kernels
import peft
import pytest
import torch
import transformers
from torch import nn
from transformers.integrations import hub_kernels
from transformers.models.llama import modeling_llama

from handrail.core.specs import Weights
from handrail.engine.engine import Engine
from handrail.engine.models.decoder import Decoder
from handrail.engine.ops.cuda import ops as cuda_ops
from handrail.engine.ops.reference import TorchOps
from handrail.patches.accelerate import snapshot, weights
from handrail.system import memory
from tests.support.acceleration import NEW_TOKENS, PROMPT, Bench, left_padded, spy
from tests.support.checkpoints import save_adapter, tiny_decoder, tiny_llama


@pytest.fixture
def bench(monkeypatch):
    return Bench(monkeypatch)


def llama(**options):
    return tiny_llama(eos_token_id=None, **options)


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    save_adapter(llama(), folder / "first", task_type="CAUSAL_LM", lora_dropout=0.1)
    save_adapter(llama(), folder / "second", seed=2, r=3, target_modules=["q_proj", "up_proj", "o_proj"])
    return folder


@pytest.fixture
def adapted(adapters):
    model = peft.PeftModel.from_pretrained(llama(), adapters / "first", "first")
    model.load_adapter(adapters / "second", "second")
    return model


def mlp(model):
    return model.model.layers[0].mlp


def grow_vocabulary(model):
    model.resize_token_embeddings(120, mean_resizing=False)
    model.lm_head.weight.data[110] = 9 * model.lm_head.weight[:99].sum(0)


def drop_a_layer(model):
    del model.model.layers[1]
    model.config.num_hidden_layers = 1


EDITS = {
    "one value in place": lambda model: model.model.norm.weight[1:2].fill_(90),
    "one row in place": lambda model: mlp(model).down_proj.weight[7].mul_(-40),
    "all values through .data": lambda model: mlp(model).down_proj.weight.data.neg_(),
    "one value through .data": lambda model: model.lm_head.weight.data[7, 1:2].fill_(900),
    "one value through NumPy": lambda model: mlp(model).down_proj.weight.detach().numpy()[7, 1:2].fill(900),
    "new data": lambda model: setattr(mlp(model).up_proj.weight, "data", torch.randn(80, 48)),
    "a new layer": lambda model: setattr(mlp(model), "up_proj", nn.Linear(48, 80, bias=False)),
    "a state dict": lambda model: model.load_state_dict(
        {"lm_head.weight": torch.randn(99, 48)}, strict=False
    ),
    "rotary frequencies": lambda model: model.model.rotary_emb.inv_freq.mul_(3),
    "a larger vocabulary": grow_vocabulary,
    "fewer layers": drop_a_layer,
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_between_calls_counts(bench, edit):
    model = llama()
    before = bench.generate(model)
    with torch.no_grad():
        EDITS[edit](model)
    assert bench.generate(model) != before


def test_one_row_of_a_tied_embedding_edited_through_data_counts(bench):
    model = llama(tie_word_embeddings=True)
    before = bench.generate(model)
    rows = model.get_input_embeddings().weight.data
    rows[7] = 3 * rows[model(PROMPT).logits[0, -1].argmax()]
    assert bench.generate(model) != before


def test_an_edit_through_an_alias_from_before_the_first_call_counts(bench):
    model = llama()
    alias = model.lm_head.weight.detach().numpy()
    before = bench.generate(model)
    alias[7, 1:3] = [90.0, -90.0]
    assert bench.generate(model) != before


def test_weights_made_in_inference_mode_are_followed(bench):
    with torch.inference_mode():
        model = llama()
        before = bench.generate(model)
        model.lm_head.weight[7, 1:3] = torch.tensor([90.0, -90.0])
        assert bench.generate(model) != before


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_precision_model_is_computed_in_float32_on_a_cpu(bench, dtype):
    model = llama().to(dtype)
    found = model.generate(PROMPT, **NEW_TOKENS).tolist()
    assert bench.places == ["engine"]
    assert found == bench.generate(model.float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_auto_is_the_models_own_values(monkeypatch, dtype):
    model, logits = llama().to(dtype), spy(monkeypatch, Decoder, "logits")
    bench = Bench(monkeypatch, Weights.AUTO)
    if dtype is torch.float32:
        bench.generate(model, do_sample=True)
    else:
        model.generate(PROMPT, max_new_tokens=1)
    halved, exact = (model.to(one)(PROMPT).logits[0, -1].float() for one in (dtype, torch.float32))
    assert bench.places == ["engine"]
    assert (logits[0][1][0] - exact).norm() <= max((halved - exact).norm(), 1e-5 * exact.norm())


@pytest.mark.parametrize("change", ["weight", "adapter"])
def test_a_change_by_a_callback_fails_one_call_and_then_falls_back(bench, adapted, change):
    norm = adapted.base_model.model.model.norm.weight.data
    original, streamer = norm.clone(), transformers.TextIteratorStreamer(SimpleNamespace(decode=str))

    def criterion(tokens, scores):
        if change == "weight":
            norm[1] = 90
        else:
            adapted.set_adapter("second", inference_mode=True)
        return False

    def call(**options):
        norm.copy_(original)
        adapted.set_adapter("first", inference_mode=True)
        return adapted.generate(PROMPT, stopping_criteria=[criterion], **NEW_TOKENS, **options)

    with pytest.raises(RuntimeError, match="changed while generate"):
        call(streamer=streamer)
    assert streamer.text_queue.queue[-1] is streamer.stop_signal
    bench.agree(call, "transformers")
    bench.generate(adapted)


def test_compiling_around_generate_does_not_keep_it_from_the_engine(bench):
    model = llama()
    expected = bench.generate(model)
    assert torch.compile(model, backend="eager").generate(PROMPT, **NEW_TOKENS).tolist() == expected
    assert torch.compile(model.generate, backend="eager")(PROMPT, **NEW_TOKENS).tolist() == expected
    assert bench.places == ["engine"] * 3


def test_a_model_is_packed_again_only_when_it_has_changed(bench, monkeypatch):
    model, other, built = llama(), llama(num_hidden_layers=1), spy(monkeypatch, Engine, "__init__")
    for pad_token_id in (0, 1):
        assert bench.generate(model) != bench.generate(other)
        model.to("cpu").eval().config.pad_token_id = pad_token_id
        model(PROMPT, output_hidden_states=True)
    assert len(built) == 2
    bench.generate(model.bfloat16().float())
    assert len(built) == 3


@pytest.mark.parametrize("way", ["dropped", "moved"])
def test_the_copy_is_freed_with_the_weights(bench, monkeypatch, way):
    model, built = llama(), spy(monkeypatch, Engine, "__init__")
    bench.generate(model)
    engine = weakref.ref(built.pop()[0][0])
    assert engine() is not None
    if way == "moved":
        model.half()
    else:
        del model
        gc.collect()
    assert engine() is None


def negated(function):
    return functools.wraps(function)(lambda *arguments: -function(*arguments))


class Mine(transformers.LlamaForCausalLM):
    pass


MODIFICATIONS = {
    "has a forward hook": lambda model, _: mlp(model).register_forward_hook(lambda *given: -given[2]),
    "'forward' has been replaced on": lambda model, _: setattr(
        mlp(model), "forward", negated(mlp(model).forward)
    ),
    "'forward' has been replaced in LlamaMLP": lambda _, patches: patches.setattr(
        modeling_llama.LlamaMLP, "forward", negated(modeling_llama.LlamaMLP.forward)
    ),
    "'rotate_half' has been replaced": lambda _, patches: patches.setattr(
        modeling_llama, "rotate_half", negated(modeling_llama.rotate_half)
    ),
    "'silu' has been replaced in torch.nn.functional": lambda _, patches: patches.setattr(
        nn.functional, "silu", functools.partial(negated(torch.tanh))
    ),
    "'rsqrt' has been replaced in torch": lambda _, patches: patches.setattr(
        torch, "rsqrt", negated(torch.rsqrt)
    ),
    "'sdpa' has been replaced in AttentionInterface": lambda _, patches: patches.setitem(
        transformers.AttentionInterface._global_mapping,
        "sdpa",
        lambda *given, **options: modeling_llama.eager_attention_forward(*given, **options),
    ),
    "for all modules": lambda _, patches: patches.setitem(
        nn.modules.module._global_forward_hooks, -1, lambda *given: None
    ),
    "'_compiled_call_impl' has been replaced": lambda model, _: setattr(
        model, "_compiled_call_impl", model._call_impl
    ),
    "is a torch.nn.modules.activation.Tanh": lambda model, _: setattr(mlp(model), "act_fn", nn.Tanh().eval()),
    "the variance_epsilon of": lambda model, _: setattr(model.model.norm, "variance_epsilon", 5.0),
    "has been removed": lambda model, _: model.model.layers.pop(1),
    "'lm_head.bias' has been added": lambda model, _: setattr(model, "lm_head", nn.Linear(48, 99)),
    "training mode": lambda model, _: model.train(),
    "not transformers' own": lambda model, _: setattr(model, "__class__", Mine),
}


@pytest.mark.parametrize("reason", MODIFICATIONS)
def test_a_model_that_computes_something_else_falls_back(bench, monkeypatch, caplog, reason):
    model = llama()
    bench.generate(model)
    MODIFICATIONS[reason](model, monkeypatch)
    bench.generate(model, "transformers")
    assert reason in caplog.text


def test_a_fallback_lasts_as_long_as_its_cause(bench):
    model = llama()
    with torch.autocast("cpu"):
        bench.generate(model, "transformers")
    with torch.overrides.BaseTorchFunctionMode():
        bench.generate(model, "transformers")
    with mlp(model).register_forward_pre_hook(lambda module, given: -given[0]):
        bench.generate(model, "transformers")
    bench.generate(model)


def test_only_transformers_default_kernels_may_replace_a_forward(bench, monkeypatch):
    class Silu(nn.Module):
        def forward(self, input):  # noqa: A002
            return input * input.sigmoid()

    loaded = SimpleNamespace(module=SimpleNamespace(layers=SimpleNamespace(Silu=Silu)))
    monkeypatch.setattr(kernels, "get_loaded_kernels", lambda: [loaded])
    monkeypatch.setattr(kernels.LayerRepository, "load", lambda _: Silu)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    monkeypatch.setattr("kernels._internals.layer.layer._CACHED_LAYER", {})
    others = {"SiLU": {"cuda": kernels.LayerRepository("someone/activation", layer_name="Silu", version=1)}}
    activation = mlp(model := llama()).act_fn
    for mapping, place in [
        (others, "transformers"),
        (hub_kernels.get_kernel_mapping_transformers(), "engine"),
    ]:
        with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
            kernels.kernelize(activation, mode=kernels.Mode.INFERENCE, device="cuda")
        assert activation.forward.__func__ is Silu.forward
        bench.generate(model, place)
    activation.forward = negated(activation.forward)
    bench.generate(model, "transformers")


def test_what_the_engine_lacks_falls_back(bench, monkeypatch, caplog):
    bench.generate(tiny_decoder("bloom"), "transformers")
    bench.generate(llama(sliding_window=8), "transformers")
    monkeypatch.setattr(memory, "memory_limit_bytes", lambda: 1000)
    bench.generate(llama(), "transformers")
    assert all(reason in caplog.text for reason in ("BloomForCausalLM", "sliding_window", "no room"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_torch_multiplies_by_the_live_tensors(bench, monkeypatch, device):
    if device == "cpu":
        monkeypatch.setattr(weights, "choose_ops", lambda kind, *_, **__: TorchOps(kind))
    model = llama(attention_bias=True).to(device)
    bench.generate(model, input_ids=PROMPT.to(device), do_sample=True)
    used, linear = set(), nn.functional.linear
    model.half().float()
    monkeypatch.setattr(snapshot, "check_functions", lambda: None)  # it would take the spy for a change
    monkeypatch.setattr(
        nn.functional,
        "linear",
        lambda rows, weight, bias: used.add(weight.data_ptr()) or linear(rows, weight, bias),
    )
    multiply = cuda_ops.multiply_floats
    monkeypatch.setattr(
        cuda_ops,
        "multiply_floats",
        lambda weight, *rest: used.add(weight.data_ptr()) or multiply(weight, *rest),
    )
    assert model.generate(PROMPT.to(device), **NEW_TOKENS).device.type == device
    assert bench.places == ["engine", "engine"]
    assert used == {one.weight.data_ptr() for one in model.modules() if isinstance(one, nn.Linear)}


def test_adapters_are_switched_disabled_scaled_and_added_without_packing(bench, adapted, monkeypatch):
    built = spy(monkeypatch, Engine, "__init__")
    answers = [bench.generate(adapted)]
    with adapted.disable_adapter():
        answers.append(bench.generate(adapted))
    with peft.helpers.rescale_adapter_scale(adapted, 3):
        answers.append(bench.generate(adapted))
    for active in (["second"], ["first", "second"]):
        adapted.base_model.set_adapter(active)
        answers.append(bench.generate(adapted))
    adapted.base_model.model.model.layers[0].self_attn.o_proj.lora_B["second"].weight.data[3, 1] = 90
    answers.append(bench.generate(adapted))
    assert len(set(map(str, answers))) == 6
    assert len(built) == 1


@pytest.mark.filterwarnings("ignore:Already unmerged")  # of layers that only the other adapter has
def test_merging_and_unmerging_take_effect(bench, adapted):
    answer = bench.generate(adapted)
    adapted.merge_adapter()
    assert bench.generate(adapted) == answer
    adapted.unmerge_adapter()
    with adapted.disable_adapter():
        assert bench.generate(adapted) != answer
    adapted.merge_adapter()
    with adapted.disable_adapter():
        assert adapted.generate(PROMPT, **NEW_TOKENS).tolist() != answer
    assert bench.places[-1] == "transformers"
    assert bench.generate(adapted.merge_and_unload()) == answer


def test_a_merge_of_one_value_that_leaves_no_trace_counts(bench):
    model = llama()
    before = bench.generate(model)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=1, target_modules=["down_proj"]))
    layer = mlp(model).down_proj
    layer.lora_A["default"].weight.data.zero_()[0, 1] = 9
    layer.lora_B["default"].weight.data[0, 0] = 9
    assert bench.generate(adapted.merge_and_unload()) != before


def test_each_row_has_the_adapter_that_it_names(bench, adapted):
    batch = left_padded(*[[5, 6, 7]] * 3)
    rows = bench.generate(adapted, **batch, adapter_names=["second", "__base__", "first"])
    assert len(set(map(tuple, rows))) == 3


def test_transformers_own_load_adapter(bench, adapters):
    model = llama()
    plain = bench.generate(model)
    model.load_adapter(str(adapters / "first"))
    assert bench.generate(model) != plain
    model.disable_adapters()
    assert bench.generate(model) == plain


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(use_dora=True, init_lora_weights=False),
        peft.LoraConfig(lora_bias=True, init_lora_weights=False),
        peft.LoraConfig(target_modules=["embed_tokens"], init_lora_weights=False),
        peft.LoraConfig(modules_to_save=["lm_head"]),
        peft.IA3Config(init_ia3_weights=False),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
    ids=["DoRA", "bias", "embeddings", "modules_to_save", "IA3", "prompt"],
)
def test_other_kinds_of_adapter_fall_back(bench, config):
    bench.generate(peft.get_peft_model(llama(), config).eval(), "transformers")
