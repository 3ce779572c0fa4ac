"""Answers a question with transformers. Nothing here knows of Handrail."""

from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class EndpointHandler:
    def __init__(self, path=""):
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")

    def __call__(self, data):
        chat = [{"role": "user", "content": data["inputs"]}]
        prompt = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        limit = data.get("parameters", {}).get("max_new_tokens", 64)
        [tokens] = self.model.generate(**prompt, max_new_tokens=limit)
        answer = tokens[prompt.input_ids.shape[1] :]
        return [{"generated_text": self.tokenizer.decode(answer, skip_special_tokens=True)}]
