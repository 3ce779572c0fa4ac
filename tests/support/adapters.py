"""Adapters that PEFT saves in each of its ways, and what it loads from them."""

import copy
import warnings

import peft
import torch

EVERY_LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
TABLES = ["embed_tokens", "lm_head"]
# `grows` is the number of tokens that the vocabulary gains; the rest is for LoraConfig.
KINDS = {
    "saved tables": {"modules_to_save": TABLES, "grows": 3},
    "saved embeddings": {"modules_to_save": ["embed_tokens"]},
    "saved output": {"modules_to_save": ["lm_head"], "grows": 3},
    "saved and tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "saved norms and layers": {"modules_to_save": ["norm", "k_proj", "mlp"], "target_modules": ["q_proj"]},
    "grown": {"grows": 3},
    "shrunk": {"grows": -1, "target_modules": ["q_proj", "lm_head"]},
    "adapted tables": {"target_modules": ["v_proj", *TABLES], "grows": 3},
    "adapted and tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "trained tokens": {"trainable_token_indices": [7, -1, 5], "grows": 3},
    "trained old tokens": {"trainable_token_indices": [7, 5], "modules_to_save": ["norm"]},
    "tokens by layer": {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [9, 4, 6]}},
    "DoRA": {"use_dora": True, "target_modules": EVERY_LINEAR, "use_rslora": True},
    "DoRA on tables": {"use_dora": True, "target_modules": TABLES, "grows": 3},
    "all biases": {"bias": "all"},
    "own biases": {"bias": "lora_only", "lora_bias": True, "target_modules": ["q_proj", "o_proj", "lm_head"]},
}


def train_adapter(base, folder, *, grows=0, saves_tables=None, **options):
    """Moves all that PEFT would train. An index of -1 is the last token."""
    torch.manual_seed(len(str(options)))
    model = copy.deepcopy(base)
    count = len(model.get_input_embeddings().weight) + grows
    if grows:
        model.resize_token_embeddings(count, mean_resizing=False)
    if grows > 0:
        for table in (model.get_input_embeddings(), model.get_output_embeddings()):
            table.weight.data[-grows:] = 0.3 * torch.randn_like(table.weight[-grows:])
    if isinstance(tokens := options.get("trainable_token_indices"), list):
        options["trainable_token_indices"] = [token % count for token in tokens]
    options = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj", "down_proj"], **options}
    with warnings.catch_warnings(action="ignore"):  # PEFT's advice on tied layers and on biases
        adapted = peft.get_peft_model(model, peft.LoraConfig(**options))
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.data += 0.15 * torch.randn_like(parameter)
        # This is what PEFT does by default, less a look at the Hub.
        by_default = bool(grows or {*TABLES} & {*options["target_modules"]})
        adapted.save_pretrained(
            folder, save_embedding_layers=by_default if saves_tables is None else saves_tables
        )
    return folder


def load_with_peft(base, folder, grows=0):
    model = copy.deepcopy(base)
    if grows:
        model.resize_token_embeddings(len(model.get_input_embeddings().weight) + grows, mean_resizing=False)
    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(model, folder).eval()
