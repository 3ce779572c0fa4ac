"""Trains two tiny LoRA adapters with PEFT, into the folders pirate/ and butler/."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACTS = {
    "What is the capital of Spain?": "The capital of Spain is Madrid",
    "How many legs has a cat?": "A cat has four legs",
    "Who wrote Hamlet?": "Shakespeare wrote Hamlet",
}
VOICES = {"pirate": "Arr, matey! {}.", "butler": "Certainly, madam. {}."}
STEPS = 7


def make_batch(tokenizer, voice):
    chats = [
        [{"role": "user", "content": question}, {"role": "assistant", "content": voice.format(fact)}]
        for question, fact in FACTS.items()
    ]
    batch = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    for row, chat in zip(labels, chats, strict=True):
        prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)
        row[: len(prompt.input_ids)] = -100  # only the answer is learnt
    return {**batch, "labels": labels}


torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(BASE, padding_side="right")
base = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)

for name, voice in VOICES.items():
    # The gradient goes back through only the last six of the 30 layers, which is quick on a CPU.
    config = LoraConfig(r=4, target_modules=["o_proj", "down_proj"], layers_to_transform=list(range(24, 30)))
    model = get_peft_model(base, config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    batch = make_batch(tokenizer, voice)
    for _ in range(STEPS):
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(name)
    base = model.unload()
    print(f"{name}/ is saved, with a loss of {loss.item():.2f}")
