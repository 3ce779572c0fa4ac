"""What one client's short requests wait while another client keeps a server busy.

The heavy client runs alone, and then beside short requests, which come at random times and have its API key
and another in turn. The exit status is 1 if an answer changes, or if the worst first token or the worst gap
between tokens takes over 4 times the median alone and over 150 ms. With --against, the heavy client is also
timed on another source tree, and may be 5% slower on this one.

Commit 7973e46 serves in order of arrival. So that only the scheduling differs, give its checkout the present
kernels/, setup.py, engine/ops/, engine/pausing.py and core/shortages.py, and build its kernels.
"""

import argparse
import base64
import json
import os
import sys
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import cycle, pairwise
from pathlib import Path
from random import Random
from statistics import median
from typing import Any
from unittest.mock import patch

import httpx

from benchmarks.harness import Sample, compare, describe_machine, served
from benchmarks.peers.models import TEXT_MODELS, VISION_MODEL, checkpoint
from benchmarks.peers.text import WORDS
from tests.support.clips import make_clip, make_picture

Body = dict[str, Any]

HEAVY_KEY, OTHER_KEY = "heavy-client", "other-client"
FACTOR, FLOOR_S, HEAVY_LOSS = 4, 0.15, 1.05
TIMES_ALONE, TIMES_BESIDE = 5, 12


@dataclass(frozen=True, slots=True)
class Scenario:
    title: str
    model: str
    weights: str
    heavy: Callable[[], list[Body]]  # sent together
    short: Callable[[], Body]


@dataclass(frozen=True, slots=True)
class TimedAnswer:
    texts: dict[int, str]  # of each choice
    first_s: float
    gaps_s: list[float]


HeavyRun = tuple[list[dict[int, str]], float]  # its answers, and its seconds


def completion(prompts: int, prompt_tokens: int, new_tokens: int) -> Body:
    random = Random(0)
    return {
        "prompt": [random.choices(WORDS, k=prompt_tokens) for _ in range(prompts)],
        "max_tokens": new_tokens,
    }


def chat(question: str, *media: Body) -> Body:
    content = [*media, {"type": "text", "text": question}]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 24}


def about_video(seconds: int) -> Body:
    url = f"data:video/mp4;base64,{base64.b64encode(make_clip(10 * seconds, 10, (640, 360))).decode()}"
    return chat("Describe this video.", {"type": "video_url", "video_url": {"url": url}})


def about_picture() -> Body:
    url = f"data:image/png;base64,{base64.b64encode(make_picture((64, 64))).decode()}"
    return chat("Describe this picture.", {"type": "image_url", "image_url": {"url": url, "detail": "low"}})


def short_text() -> Body:
    return {"prompt": "The three largest rivers of Europe are", "max_tokens": 24}


SCENARIOS = {
    "prompts": Scenario(
        "one request of 64 prompts with 192 new tokens each",
        TEXT_MODELS["135m"],
        "auto",
        lambda: [completion(64, 32, 192)],
        short_text,
    ),
    "long": Scenario(
        "one prompt of 4,000 tokens",
        TEXT_MODELS["135m"],
        "auto",
        lambda: [completion(1, 4000, 8)],
        short_text,
    ),
    "video": Scenario("one video of 64 s", VISION_MODEL, "int8", lambda: [about_video(64)], short_text),
    "videos": Scenario(
        "four videos of 12 s, beside a 64x64 picture",
        VISION_MODEL,
        "int8",
        lambda: [about_video(12)] * 4,
        about_picture,
    ),
}


def ask(client: httpx.Client, key: str, body: Body) -> TimedAnswer:
    """Each request has a salt of its own, so no cache helps it."""
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    body = body | {"stream": True, "temperature": 0, "ignore_eos": True, "cache_salt": uuid.uuid4().hex}
    texts, times = defaultdict[int, str](str), [time.perf_counter()]
    with client.stream("POST", route, json=body, headers={"Authorization": f"Bearer {key}"}) as response:
        if response.is_error:
            sys.exit(f"The server refused a request: {response.read().decode()}")
        for line in response.iter_lines():
            for choice in json.loads(line[6:])["choices"] if line.startswith("data: {") else ():
                if text := choice.get("text") or choice.get("delta", {}).get("content"):
                    texts[choice["index"]] += text
                    times.append(time.perf_counter())
    first_s, *gaps_s = (later - earlier for earlier, later in pairwise(times))
    return TimedAnswer(dict(texts), first_s, gaps_s)


def ask_together(client: httpx.Client, bodies: list[Body]) -> HeavyRun:
    started = time.perf_counter()
    with ThreadPoolExecutor(len(bodies)) as pool:
        texts = [answer.texts for answer in pool.map(partial(ask, client, HEAVY_KEY), bodies)]
    return texts, time.perf_counter() - started


@contextmanager
def warm_server(scenario: Scenario, weights: str | None, source: Path | None) -> Iterator[httpx.Client]:
    flags = ("--weights", weights or scenario.weights, "--api-key", HEAVY_KEY, "--api-key", OTHER_KEY)
    with (
        patch.dict(os.environ, {"PYTHONPATH": str(source.resolve())} if source else {}),
        served(str(checkpoint(scenario.model)), *flags) as client,
    ):
        ask(client, OTHER_KEY, scenario.short())
        yield client


def judge(what: str, alone: list[float], beside: list[float]) -> bool:
    if not beside:
        print(f"  {what:26} none was sent before the heavy client ended  MISSED")
        return False
    limit_s = max(FACTOR * median(alone), FLOOR_S)
    print(
        f"  {what:26} alone {1000 * median(alone):5.0f} ms; beside: median {1000 * median(beside):5.0f}, "
        f"worst {1000 * max(beside):5.0f} of {len(beside):3}; limit {1000 * limit_s:5.0f}"
        f"{'' if max(beside) <= limit_s else '  MISSED'}"
    )
    return max(beside) <= limit_s


def measure_waits(client: httpx.Client, heavy: list[Body], short: Body, heavy_alone: HeavyRun) -> bool:
    """The heavy client is repeated until enough short requests have run beside it."""
    alone = [ask(client, OTHER_KEY, short) for _ in range(TIMES_ALONE)]
    heavy_texts, heavy_s = heavy_alone
    beside: dict[str, list[TimedAnswer]] = {OTHER_KEY: [], HEAVY_KEY: []}
    keys, random, runs = cycle(beside), Random(0), list[HeavyRun]()
    with ThreadPoolExecutor(1) as pool:
        while (count := sum(map(len, beside.values()))) < TIMES_BESIDE and len(runs) < TIMES_BESIDE:
            running = pool.submit(ask_together, client, heavy)
            pause_s = random.uniform(0.05, 0.25)  # so that one meets the heavy client's arrival
            while not wait([running], pause_s).done:
                key = next(keys)
                beside[key].append(ask(client, key, short))
                pause_s = random.uniform(0, heavy_s / TIMES_BESIDE) + 0.1  # it is alone again by then
            runs.append(running.result())
    shared_s = median(seconds for _, seconds in runs)
    print(f"  heavy: alone {heavy_s:.1f} s; {shared_s:.1f} s in {len(runs)} runs beside {count} requests")
    verdicts = []
    for name, answers in (("another key", beside[OTHER_KEY]), ("the same key", beside[HEAVY_KEY])):
        firsts = ([one.first_s for one in side] for side in (alone, answers))
        gaps = ([gap for one in side for gap in one.gaps_s] for side in (alone, answers))
        verdicts += [judge(f"first token, {name}", *firsts), judge(f"gaps, {name}", *gaps)]
    shorts = [*alone, *beside[OTHER_KEY], *beside[HEAVY_KEY]]
    is_equal = all(texts == heavy_texts for texts, _ in runs)
    is_equal &= all(one.texts == alone[0].texts for one in shorts)
    print(f"  answers: {'equal' if is_equal else 'CHANGED'}", flush=True)
    return is_equal and all(verdicts)


def score_one_step(client: httpx.Client) -> Any:
    """No scheduler has a say in these log-probabilities, so they tell whether two trees round alike."""
    body = short_text() | {"max_tokens": 1, "temperature": 0, "logprobs": 5}
    response = client.post("/v1/completions", json=body, headers={"Authorization": f"Bearer {OTHER_KEY}"})
    return response.raise_for_status().json()["choices"][0]["logprobs"]["top_logprobs"]


def compare_heavy(
    client: httpx.Client, peer: httpx.Client, heavy: list[Body], rounds: int
) -> tuple[bool, HeavyRun]:
    """Whether it is fast enough and has the same answers, and one of this tree's runs."""
    runs: dict[httpx.Client, list[HeavyRun]] = {client: [], peer: []}

    def sample(server: httpx.Client) -> Sample:
        runs[server].append(ask_together(server, heavy))
        return Sample(runs[server][-1][1], "")

    is_as_fast = compare(partial(sample, peer), partial(sample, client), rounds, round(1 / HEAVY_LOSS, 3))
    own = runs[client][-1]
    is_equal = all(texts == own[0] for side in runs.values() for texts, _ in side)
    if not is_equal and score_one_step(client) != score_one_step(peer):
        print("answers of the two trees: not comparable, as their kernels round differently")
        return is_as_fast, own
    print(f"answers of the two trees: {'equal' if is_equal else 'CHANGED'}")
    return is_as_fast and is_equal, own


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--weights", help="by default auto for text, and int8 for video")
    parser.add_argument("--source", type=Path, help="serve from this src folder, with its kernels built")
    parser.add_argument("--against", type=Path, help="another such folder")
    parser.add_argument("--rounds", type=int, default=3, help="with --against")
    options, verdicts = parser.parse_args(), []
    print(describe_machine())
    for name in options.only:
        scenario = SCENARIOS[name]
        print(f"{name}: {scenario.title}", flush=True)
        heavy = scenario.heavy()
        with warm_server(scenario, options.weights, options.source) as client:
            if options.against is None:
                alone = ask_together(client, heavy)
            else:
                with warm_server(scenario, options.weights, options.against) as peer:
                    holds, alone = compare_heavy(client, peer, heavy, options.rounds)
                verdicts.append(holds)
            verdicts.append(measure_waits(client, heavy, scenario.short(), alone))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
