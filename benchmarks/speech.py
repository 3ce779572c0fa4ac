"""Whisper in int8 over HTTP, against faster-whisper in process: each client has its own 60 s of speech.

    benchmarks/install_peers.sh FOLDER faster-whisper
    python -m benchmarks.speech FOLDER

Both decode greedily, with timestamps, in a given language, and read each window without the text before it.
Only Handrail would sample a repetitive window again. The peer's time is that of its fastest mode.
espeak-ng speaks the clips.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import wave
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import NamedTuple

import httpx

from benchmarks.harness import describe_machine, served
from benchmarks.peers.models import checkpoint

_CLIP_S = 60
_REQUIRED = {1: 1.0, 4: 1.3}  # by the number of clients
_VOICES = ("en-us", "en-gb-x-rp", "en-us+m3", "en-gb")
_SENTENCES = (
    "The morning train left the station a little late, because snow had covered the bridge.",
    "A woman near the window opened her book and began to read about the history of the city.",
    "Her brother had promised to meet her at the market, where people sell bread and fresh fish.",
    "Nobody knew how long the journey would take, so the driver asked everyone to be patient.",
    "After an hour the sun came out, and the children could see horses in the fields.",
    "An old teacher told them a story about a king who was afraid of the sea.",
    "They listened carefully, and then they asked many questions that he could not answer.",
    "When the train finally arrived, the streets were already full of people going to work.",
    "She found her brother outside a small restaurant, drinking coffee with his friends.",
    "Together they walked along the river and talked about their plans for the summer.",
    "In the evening she wrote a long letter to her mother, and went to bed early.",
)


class Clip(NamedTuple):
    file: Path
    text: str


_Transcriber = Callable[[list[Clip]], tuple[float, list[str]]]  # seconds for all, and their texts


def speak(file: Path, text: str, voice: str, seconds: int | None = None) -> Clip:
    """With silence after it, to last so many seconds."""
    subprocess.run(["espeak-ng", "-v", voice, "-s", "147", "-w", file, text], check=True)
    if seconds:
        with wave.open(str(file)) as reader:
            form, samples = reader.getparams(), reader.readframes(reader.getnframes())
        with wave.open(str(file), "wb") as writer:
            writer.setparams(form)
            writer.writeframes(samples.ljust(seconds * form.framerate * form.sampwidth, b"\0"))
    return Clip(file, text)


def count_errors(spoken: str, written: str) -> int:
    """Words that were changed, lost or added, whatever their case and punctuation."""
    wanted, found = (re.findall(r"[\w']+", text.lower()) for text in (spoken, written))
    costs = list(range(len(found) + 1))
    for row, word in enumerate(wanted, 1):
        above, costs = costs, [row]
        for at, other in enumerate(found):
            costs.append(min(above[at] + (word != other), above[at + 1] + 1, costs[at] + 1))
    return costs[-1]


@contextmanager
def _peer(home: Path, model: str) -> Iterator[Callable[..., tuple[float, list[str]]]]:
    command = [f"{home}/bin/python", "-m", "benchmarks.peers.drivers.whisper", f"{home}/models/{model}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as driver:

        def transcribe(clips: list[Clip], *, is_batched: bool, workers: int) -> tuple[float, list[str]]:
            assert driver.stdout
            job = [[str(clip.file) for clip in clips], is_batched, workers]
            print(json.dumps(job), file=driver.stdin, flush=True)
            seconds, texts = json.loads(driver.stdout.readline())
            return seconds, texts

        yield transcribe


def _ask_server(client: httpx.Client, clips: list[Clip]) -> tuple[float, list[str]]:
    def ask(clip: Clip) -> str:
        form = {"language": "en", "response_format": "verbose_json"}
        reply = client.post("/v1/audio/transcriptions", data=form, files={"file": clip.file.read_bytes()})
        return str(reply.raise_for_status().json()["text"])

    started_s = perf_counter()
    with ThreadPoolExecutor(len(clips)) as pool:
        texts = list(pool.map(ask, clips))
    return perf_counter() - started_s, texts


def _compare(sides: dict[str, _Transcriber], clips: list[Clip], rounds: int) -> float:
    times: dict[str, list[float]] = {name: [] for name in sides}
    words = sum(len(clip.text.split()) for clip in clips)
    for number in range(rounds):
        for name in reversed(sides) if number % 2 else sides:
            seconds, texts = sides[name](clips)
            times[name].append(seconds)
            errors = sum(count_errors(clip.text, text) for clip, text in zip(clips, texts, strict=True))
            print(f"  {name:36} {seconds:6.2f} s, word error {errors / words:.1%}", flush=True)
    own = median(times.pop("Handrail"))
    return min(map(median, times.values())) / own


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peers", type=Path, help="the folder that install_peers.sh was given")
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    print(describe_machine())
    model, misses = "whisper-small", 0
    with (
        tempfile.TemporaryDirectory() as folder,
        served(str(checkpoint(f"openai/{model}")), "--weights", "int8") as client,
        _peer(arguments.peers / "faster-whisper", model) as peer,
    ):
        greeting = speak(Path(folder, "greeting.wav"), "Good morning.", _VOICES[0])
        texts = [" ".join(_SENTENCES[first:] + _SENTENCES[:first]) for first in range(0, 12, 3)]
        clips = [
            speak(Path(folder, f"{voice}.wav"), text, voice, _CLIP_S)
            for voice, text in zip(_VOICES, texts, strict=True)
        ]
        for count, required in _REQUIRED.items():
            sides: dict[str, _Transcriber] = {"Handrail": partial(_ask_server, client)}
            for workers in {1, min(count, os.cpu_count() or 1)}:
                for mode in ("plain", "batched"):
                    name = f"faster-whisper, {mode}, {workers} at once"
                    sides[name] = partial(peer, is_batched=mode == "batched", workers=workers)
            for transcribe in sides.values():  # loads each, with every worker and the detector of speech
                transcribe([greeting] * min(count, os.cpu_count() or 1))
            print(f"{count} client{'s' * (count > 1)}")
            ratio = _compare(sides, clips[:count], arguments.rounds)
            print(f"  ratio: {ratio:.2f}x; required: {required}x")
            misses += ratio < required
    sys.exit(misses > 0)


if __name__ == "__main__":
    main()
