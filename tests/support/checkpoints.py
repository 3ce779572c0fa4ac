"""Real and tiny checkpoints, and what transformers makes of them."""

import functools
import tempfile
from pathlib import Path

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


def tiny_llama(**options):
    config = transformers.LlamaConfig(**{**TINY_TEXT, "vocab_size": 99, **options})
    return randomise(transformers.LlamaForCausalLM(config))


def tiny_smolvlm(vocabulary_size=99, placeholder=98):
    """A tile is 32 pixels wide and becomes 4 tokens."""
    text = {**TINY_TEXT, "model_type": "llama", "vocab_size": vocabulary_size}
    config = transformers.SmolVLMConfig(
        text_config=text,
        vision_config=TINY_VISION,
        scale_factor=2,
        image_token_id=placeholder,
        pad_token_id=2,
    )
    return randomise(transformers.SmolVLMForConditionalGeneration(config))


def save_tiny_smolvlm(folder):
    """With SmolVLM2's own tokenizer and processor, scaled down to at most five tiles a picture."""
    processor = transformers.AutoProcessor.from_pretrained(smolvlm2_folder())
    processor.image_seq_len = 4
    for part in (processor.image_processor, processor.video_processor):
        part.size, part.max_image_size = {"longest_edge": 64}, {"longest_edge": 32}
    processor.save_pretrained(folder)
    tiny_smolvlm(49280, processor.image_token_id).save_pretrained(folder)
    return folder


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
            self.append(logits)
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
