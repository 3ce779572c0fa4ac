"""Each protocol over HTTP, as a route and the requests that it is sent."""

from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.json import encode

from handrail.bench.address import BenchUrl
from handrail.bench.connection import BenchConnection, frame_request
from handrail.bench.options import Workload
from handrail.bench.prompts import PromptGenerator
from handrail.bench.responses import read_answer
from handrail.bench.targets import BenchTarget, RequestSample
from handrail.bench.tensors import SyntheticInputs, TritonConfig, handler_body

_Request = Callable[[int], bytes]  # from a request's number to all its bytes
_Body = Callable[[int], dict[str, Any]]


class Routes:
    """Makes the target for a path. With `--data`, every one of them sends that as it is."""

    def __init__(self, address: BenchUrl, work: Workload) -> None:
        self._address = address
        self._work = work
        self._prompt = PromptGenerator(work.prompt_tokens).text

    def chat(self, path: str, model: str | None) -> BenchTarget:
        options = self._openai_options(model)

        def body(number: int) -> dict[str, Any]:
            return {"messages": [{"role": "user", "content": self._prompt(number)}], **options}

        return self._json("OpenAI chat", path, model, body)

    def completions(self, path: str, model: str | None) -> BenchTarget:
        options = self._openai_options(model)
        return self._json("OpenAI completions", path, model, lambda n: {"prompt": self._prompt(n), **options})

    def tgi(self, path: str, model: str | None, *, adapter: str | None = None) -> BenchTarget:
        parameters = {"max_new_tokens": self._work.new_tokens, "details": True}
        options: dict[str, Any] = {"parameters": parameters | ({"adapter_id": adapter} if adapter else {})}
        if not path.endswith(("/generate", "/generate_stream")):
            options["stream"] = True
        return self._json("TGI", path, adapter or model, lambda n: {"inputs": self._prompt(n), **options})

    def handler(self, path: str, model: str | None) -> BenchTarget:
        return self._json("handler", path, model, lambda n: handler_body(self._prompt(n), self._work))

    def kserve(self, path: str, config: TritonConfig) -> BenchTarget:
        verb = path.rpartition("/")[2]
        protocol = f"KServe {verb}"
        if self._work.data is not None:
            return self._given(protocol, path, config.name, self._work.data)
        synthetic = SyntheticInputs(config, self._work, streams=verb == "generate_stream")
        if verb == "infer":
            return self._target(protocol, path, config.name, partial(self._infer, path, synthetic))
        return self._json(protocol, path, config.name, partial(_flat_body, synthetic))

    def _openai_options(self, model: str | None) -> dict[str, Any]:
        length = {"max_tokens": self._work.new_tokens, "ignore_eos": True}
        stream = {"stream": True, "stream_options": {"include_usage": True}}
        return length | stream | ({"model": model} if model else {})

    def _infer(self, path: str, synthetic: SyntheticInputs, number: int) -> bytes:
        """Tensors are binary both ways, as in Triton's client, unless the answer has counts to read."""
        tensors = synthetic.tensors(number)
        inputs = [
            {"name": one.name, "datatype": one.datatype, "shape": one.shape}
            | {"parameters": {"binary_data_size": len(one.data)}}
            for one in tensors
        ]
        parameters = synthetic.parameters(number) | {"binary_data_output": not synthetic.counts_tokens}
        outline = encode({"inputs": inputs, "parameters": parameters})
        body = b"".join([outline, *(one.data for one in tensors)])
        headers = f"Content-Type: application/octet-stream\r\nInference-Header-Content-Length: {len(outline)}"
        return frame_request(self._address, "POST", path, body, f"{headers}\r\n")

    def _json(self, protocol: str, path: str, model: str | None, body: _Body) -> BenchTarget:
        if self._work.data is not None:
            return self._given(protocol, path, model, self._work.data)
        post = partial(frame_request, self._address, "POST", path)
        return self._target(protocol, path, model, lambda number: post(encode(body(number))))

    def _given(self, protocol: str, path: str, model: str | None, data: bytes) -> BenchTarget:
        request = frame_request(self._address, "POST", path, data)
        return self._target(protocol, path, model, lambda _: request)

    def _target(self, protocol: str, path: str, model: str | None, request: _Request) -> BenchTarget:
        url = f"{self._address.origin}{path}{self._address.query}"
        return BenchTarget(protocol, url, model, request, partial(_HttpClient, self._address))


def _flat_body(synthetic: SyntheticInputs, number: int) -> dict[str, Any]:
    values = {one.name: synthetic.values(one, number) for one in synthetic.inputs}
    return synthetic.parameters(number) | {name: it[0] if len(it) == 1 else it for name, it in values.items()}


class _HttpClient(BenchConnection):
    async def send(self, request: bytes) -> RequestSample:
        return read_answer(await self.exchange(request))
