"""Asks a running server's model and both of its adapters at once: python ask.py QUESTION"""

import sys
from concurrent.futures import ThreadPoolExecutor

from huggingface_hub import InferenceClient

MODELS = ["plain", "pirate", "butler"]


def ask(model):
    client = InferenceClient("http://127.0.0.1:8000")
    messages = [{"role": "user", "content": sys.argv[1]}]
    return client.chat_completion(messages, model=model, max_tokens=16).choices[0].message.content


with ThreadPoolExecutor() as pool:
    for model, answer in zip(MODELS, pool.map(ask, MODELS), strict=True):
        print(f"{model}: {answer}")
