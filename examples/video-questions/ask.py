"""Asks a running server about a clip: python ask.py CLIP QUESTION..."""

import base64
import sys
from pathlib import Path

from huggingface_hub import InferenceClient

clip, *questions = sys.argv[1:]
url = "data:video/mp4;base64," + base64.b64encode(Path(clip).read_bytes()).decode()
video = {"type": "video_url", "video_url": {"url": url, "fps": 1, "max_frames": 8}}
client = InferenceClient("http://127.0.0.1:8000")

for question in questions:
    messages = [{"role": "user", "content": [video, {"type": "text", "text": question}]}]
    reply = client.chat_completion(messages, max_tokens=60)
    cached = reply.usage.prompt_tokens_details["cached_tokens"]
    print(question)
    print(f"  {reply.choices[0].message.content}")
    print(f"  ({cached} of {reply.usage.prompt_tokens} prompt tokens were cached)")
