"""Chooses the route over HTTP: the one in the URL, or else by what the server says that it serves."""

import re
from contextlib import aclosing
from typing import Any
from urllib.parse import quote, unquote

from handrail.bench.address import BenchUrl
from handrail.bench.connection import BenchConnection, frame_request
from handrail.bench.options import Workload
from handrail.bench.responses import parse
from handrail.bench.routes import Routes
from handrail.bench.targets import BenchTarget
from handrail.bench.tensors import TritonConfig, read_config
from handrail.core.errors import HandrailError

# `base` is a proxy's prefix, or a route that is none of ours.
_KSERVE_PATH = re.compile(
    r"(?P<base>.*?)/v2/models/(?P<name>[^/]+)(?P<version>/versions/\d+)?(?P<route>/infer|/generate(_stream)?)?"
)
_OTHER_PATH = re.compile(
    r"(?P<base>.*?)(/models/(?P<name>[^/]+))?"
    r"(?P<route>/v1(/chat/completions|/completions)?|/v2|/generate(_stream)?|/predict|/invocations)?"
)


async def find_http_target(address: BenchUrl, work: Workload) -> BenchTarget:
    path = _KSERVE_PATH.fullmatch(address.path) or _OTHER_PATH.fullmatch(address.path)
    assert path, "every part of the second pattern is optional"
    if path["name"] and work.model not in (None, unquote(path["name"])):
        raise HandrailError(f"The URL names the model '{unquote(path['name'])}'; leave out --model.")
    async with aclosing(BenchConnection(address)) as connection:
        name = unquote(path["name"]) if path["name"] else work.model
        server = _Server(connection, address, path["base"], work, name)
        route = path["route"] or ""
        if path.re is _KSERVE_PATH:
            return await server.kserve(path["version"] or "", route)
        if route == "/v2":
            return await server.kserve()
        if route.startswith("/v1"):
            return await server.openai(route)
        return await (server.hugging_face(route) if route else server.choose())


class _Server:
    def __init__(
        self, connection: BenchConnection, address: BenchUrl, base: str, work: Workload, name: str | None
    ) -> None:
        self._connection = connection
        self._address = address
        self._base = base
        self._work = work
        self._name = name
        self._root = f"{base}/models/{quote(name, '')}" if name else base  # of one model's routes
        self._routes = Routes(address, work)
        self._body = parse(work.data or b"")

    async def choose(self) -> BenchTarget:
        if not (info := await self._get(f"{self._root}/info")):
            return await self._choose_without_info()
        if _is_checkpoint(info):
            is_tgi = isinstance(self._body, dict) and "inputs" in self._body
            return await (self.hugging_face("/") if is_tgi else self.openai("/v1"))
        config = await self._config(self._name or str(info.get("model_id")))
        return await (self.hugging_face("/") if config is None or config.is_view else self.kserve())

    async def _choose_without_info(self) -> BenchTarget:
        """An adapter has no /info, and nor do other servers."""
        listed = await self._openai_models()
        if listed and (not self._name or {self._name, self._name.rpartition("/")[2]} & {*listed}):
            return await self.openai("/v1")
        if await self._get(f"{self._base}/v2"):
            return await self.kserve()
        if self._name:
            raise await self._no_such_model()
        return self._routes.handler(self._base or "/", None)

    async def openai(self, route: str) -> BenchTarget:
        """Completions are the default: every checkpoint takes them, and they add no template to a prompt."""
        is_chat = "chat" in route or (
            route == "/v1" and isinstance(self._body, dict) and "messages" in self._body
        )
        make = self._routes.chat if is_chat else self._routes.completions
        route = "/v1/chat/completions" if is_chat else "/v1/completions"
        if self._work.data is None:
            return make(self._base + route, self._name or next(iter(await self._openai_models()), None))
        if self._name and not await self._get(f"{self._root}/info"):
            raise HandrailError(f"--data is sent as it is; put '{self._name}' in its 'model'.")
        return make(self._root + route, self._name)

    async def hugging_face(self, route: str) -> BenchTarget:
        info = await self._get(f"{self._root}/info")
        if self._name and not info:
            if self._work.data is None and self._name in await self._openai_models():
                return self._routes.tgi(self._base + route, None, adapter=self._name)
            raise await self._no_such_model()
        is_tgi = _is_checkpoint(info) or route.startswith("/generate")
        name = str(info["model_id"]) if "model_id" in info else None
        return (self._routes.tgi if is_tgi else self._routes.handler)(self._root + route, name)

    async def kserve(self, version: str = "", route: str = "") -> BenchTarget:
        name = self._name or await self._first_tensor_model()
        if not (config := await self._config(name, version)):
            raise await self._no_such_model(name + version)
        is_flat = isinstance(self._body, dict) and "inputs" not in self._body
        route = route or ("/generate_stream" if config.streams else "/generate" if is_flat else "/infer")
        return self._routes.kserve(f"{self._base}/v2/models/{quote(name, '')}{version}{route}", config)

    async def _config(self, name: str, version: str = "") -> TritonConfig | None:
        document = await self._get(f"{self._base}/v2/models/{quote(name, '')}{version}/config")
        return read_config(document) if document else None

    async def _first_tensor_model(self) -> str:
        if name := (await self._get(f"{self._base}/info")).get("model_id"):
            return str(name)
        if names := await self._tensor_models():
            return names[0]
        raise HandrailError("The server has no model that is ready.")

    async def _tensor_models(self) -> list[str]:
        return _names(await self._ask("POST", f"{self._base}/v2/repository/index", b'{"ready":true}'), "name")

    async def _openai_models(self) -> list[str]:
        return _names((await self._get(f"{self._base}/v1/models")).get("data"), "id")

    async def _no_such_model(self, name: str | None = None) -> HandrailError:
        names = ", ".join(dict.fromkeys(await self._tensor_models() + await self._openai_models()))
        return HandrailError(f"No model '{name or self._name}' is ready there. Models: {names or 'none'}.")

    async def _get(self, path: str) -> dict[str, Any]:
        """Empty if the server has no such object."""
        document = await self._ask("GET", path)
        return document if isinstance(document, dict) else {}

    async def _ask(self, method: str, path: str, body: bytes = b"") -> Any:
        answer = await self._connection.exchange(frame_request(self._address, method, path, body))
        if answer.status == 401:
            raise HandrailError(f"{self._address.origin} answers 401; give its key with --api-key.")
        return parse(answer.body) if answer.status == 200 else None


def _is_checkpoint(info: dict[str, Any]) -> bool:
    return "max_stop_sequences" in info


def _names(rows: object, key: str) -> list[str]:
    listed = rows if isinstance(rows, list) else []
    return [str(row[key]) for row in listed if isinstance(row, dict) and key in row]
