"""Indexes the passages, retrieves the nearest to a question, reranks those, and answers from the best."""

import sys

import cohere
import numpy
from openai import OpenAI
from passages import write_passages

URL = "http://127.0.0.1:8000"
CANDIDATES = 20

openai = OpenAI(base_url=f"{URL}/v1", api_key="none")
reranker = cohere.ClientV2(base_url=URL, api_key="none")


def embed(texts):
    reply = openai.embeddings.create(model="embedder", input=texts)
    return numpy.array([item.embedding for item in reply.data])


def main(question):
    passages = write_passages()
    index = embed(passages)
    print(f"Indexed {len(index)} passages.")

    cosines = index @ embed([question])[0]  # this model's vectors have unit length
    nearest = [passages[row] for row in cosines.argsort()[::-1][:CANDIDATES]]

    ranking = reranker.rerank(model="reranker", query=question, documents=nearest, top_n=1)
    source = nearest[ranking.results[0].index]
    print(f"Source: {source}")

    messages = [{"role": "user", "content": f"{source}\n\nAnswer in one sentence. {question}"}]
    reply = openai.chat.completions.create(model="chat", messages=messages, temperature=0, max_tokens=40)
    print(f"Answer: {reply.choices[0].message.content}")


if __name__ == "__main__":
    main(" ".join(sys.argv[1:]) or "When was Ottermouth founded?")
