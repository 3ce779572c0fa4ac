"""A handler of the usual kind: a base model by its Hub id, and the PEFT adapter in its own folder."""

from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE = "Qwen/Qwen3-8B"


class EndpointHandler:
    def __init__(self, path: str = "") -> None:
        dtype = torch.float16 if torch.cuda.is_available() else torch.float32
        base = AutoModelForCausalLM.from_pretrained(BASE, dtype=dtype, device_map="auto")
        self.model: Any = PeftModel.from_pretrained(base, path).eval()
        self.tokenizer = AutoTokenizer.from_pretrained(BASE)

    def __call__(self, data: dict[str, Any]) -> list[dict[str, Any]]:
        inputs = self.tokenizer(f"Question: {data['inputs']}", return_tensors="pt").to(self.model.device)
        options = {"do_sample": True, "temperature": 0.7, "top_p": 0.9, **data.get("parameters", {})}
        [tokens] = self.model.generate(**inputs, **options)
        return [{"generated_text": self.tokenizer.decode(tokens[inputs["input_ids"].shape[1] :])}]
