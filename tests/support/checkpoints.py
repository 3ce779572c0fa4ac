"""Real and tiny checkpoints, and what transformers makes of them."""

import copy
import functools
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from huggingface_hub import snapshot_download
from transformers.video_utils import load_video

SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
TINY_TEXT = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 512,
    "rms_norm_eps": 0.01,
    "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
}
TINY_VISION = {
    "hidden_size": 40,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
    "layer_norm_eps": 0.01,
}
CANVASES = [[32, 64], [64, 32], [64, 64], [96, 32], [32, 96]]


@functools.cache
def smolvlm2_folder():
    return Path(snapshot_download(SMOLVLM2, allow_patterns=["*.json", "model.safetensors", "merges.txt"]))


def randomise(model):
    """transformers starts norms at one and all else near zero, where a wrong formula would not show."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.dim() == 1:
            parameter.data = 0.3 * noise + name.endswith("weight")
        else:
            parameter.data = 1.5 * noise / parameter[0].numel() ** 0.5
    return model.eval()


def _tiny_text(options):
    """A copy, as some configs write their own defaults into the `rope_parameters` that they are given."""
    return copy.deepcopy(TINY_TEXT) | options


def tiny_decoder(model_type, **options):
    config = transformers.AutoConfig.for_model(model_type, **_tiny_text({"vocab_size": 99, **options}))
    return randomise(transformers.AutoModelForCausalLM.from_config(config))


def tiny_llama(**options):
    return tiny_decoder("llama", **options)


def _tiny_with_vision(model_type, text, vision, **options):
    config = transformers.AutoConfig.for_model(
        model_type, text_config=_tiny_text(text), vision_config={**TINY_VISION, **vision}, **options
    )
    return randomise(transformers.AutoModelForImageTextToText.from_config(config))


def tiny_smolvlm(vocabulary_size=99, placeholder=98, model_type="smolvlm"):
    """A tile is 32 pixels wide and becomes 4 tokens."""
    text = {"model_type": "llama", "vocab_size": vocabulary_size}
    return _tiny_with_vision(model_type, text, {}, scale_factor=2, image_token_id=placeholder, pad_token_id=2)


def tiny_llava(vocabulary_size=99, placeholder=98, *, model_type="llava", text=None, vision=None, **options):
    """A tile is 32 pixels wide and becomes 16 tokens."""
    text = {"model_type": "mistral", "sliding_window": 40, "vocab_size": vocabulary_size, **(text or {})}
    vision = {"model_type": "clip_vision_model", "num_hidden_layers": 3, **(vision or {})}
    return _tiny_with_vision(model_type, text, vision, image_token_index=placeholder, **options)


def tiny_llava_next(vocabulary_size=99, placeholder=98, **options):
    return tiny_llava(
        vocabulary_size, placeholder, model_type="llava_next", image_grid_pinpoints=CANVASES, **options
    )


def save_tiny_smolvlm(folder, model_type="smolvlm"):
    """With SmolVLM2's own tokenizer and processor, scaled down to at most five tiles a picture."""
    processor = transformers.AutoProcessor.from_pretrained(smolvlm2_folder())
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    if model_type == "smolvlm":
        processor.image_seq_len = 4
        for part in (processor.image_processor, processor.video_processor):
            part.size, part.max_image_size = sizes.values()
    else:
        pictures = transformers.Idefics3ImageProcessor(**sizes)
        processor = transformers.Idefics3Processor(pictures, processor.tokenizer, 4, processor.chat_template)
    processor.save_pretrained(folder)
    tiny_smolvlm(49280, processor.image_token_id, model_type).save_pretrained(folder)
    return folder


def save_tiny_llava(folder, model_type="llava_next"):
    """With SmolVLM2's tokenizer and chat template, which suit any model that marks a picture <image>."""
    donor = transformers.AutoProcessor.from_pretrained(smolvlm2_folder())
    sizes = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
    if model_type == "llava":
        make, combine, pictures = (
            tiny_llava,
            transformers.LlavaProcessor,
            transformers.CLIPImageProcessor(**sizes),
        )
    else:
        make, combine = tiny_llava_next, transformers.LlavaNextProcessor
        pictures = transformers.LlavaNextImageProcessor(**sizes, image_grid_pinpoints=CANVASES)
    processor = combine(
        pictures, donor.tokenizer, 8, "default", donor.chat_template, num_additional_image_tokens=1
    )
    processor.save_pretrained(folder)
    make(49280, donor.image_token_id).save_pretrained(folder)
    return folder


def save_adapter(model, folder, seed=1, **options):
    """Returns PEFT's model. A new adapter does nothing, so this one is given weights that change the text."""
    options = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj", "down_proj"], **options}
    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**options))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in adapted.named_parameters():
        if ".lora_A." in name or ".lora_B." in name:
            parameter.data = (
                0.6 * torch.randn(parameter.shape, generator=generator) / parameter.shape[-1] ** 0.5
            )
    # This is what PEFT does by default, less the warning and a look at the Hub.
    adapted.save_pretrained(folder, save_embedding_layers="lm_head" in options["target_modules"])
    return adapted.eval()


def process_chat(processor, content, **options):
    chat = [{"role": "user", "content": content}]
    return processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt", **options
    )


def process_video_chat(processor, text, clip):
    """transformers reads every frame with PyAV and samples them itself; its default needs a system FFmpeg."""
    with tempfile.NamedTemporaryFile(suffix=".mp4") as file:
        file.write(clip)
        file.flush()
        frames, metadata = load_video(file.name, backend="pyav")
    content = [{"type": "text", "text": text}, {"type": "video", "video": frames}]
    sampling = {"video_metadata": [metadata], "do_sample_frames": True}
    return process_chat(processor, content, processor_kwargs=sampling)


def greedy_reference(model, inputs, count):
    """The new tokens, and the logits that each was chosen from. The end token is like any other."""
    output = model.generate(
        **inputs,
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=[],
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return output.sequences[0, -count:].tolist(), torch.cat(output.logits)


def greedy_run(engine, prompts, count):
    """For each prompt, what `greedy_reference` gives."""

    class Recorder(list):
        def choose(self, logits, history):
            self.append(logits.cpu())
            return int(logits.argmax())

    recorders = [Recorder() for _ in prompts]
    running = {engine.add(*pair): pair[1] for pair in zip(prompts, recorders, strict=True)}
    sequences = list(running)
    while running:
        for sequence in engine.step():
            if len(running[sequence]) == count:
                engine.remove(sequence)
                del running[sequence]
    return [(one.tokens[-count:], torch.stack(seen)) for one, seen in zip(sequences, recorders, strict=True)]
