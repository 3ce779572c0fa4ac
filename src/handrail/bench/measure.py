"""From a URL to a report."""

import asyncio
from collections.abc import Callable

import uvloop

from handrail.bench.address import BenchUrl, parse_address
from handrail.bench.discovery import find_http_target
from handrail.bench.load import apply_load
from handrail.bench.options import LoadProfile, Workload
from handrail.bench.statistics import BenchReport
from handrail.bench.targets import BenchTarget, RequestError
from handrail.core.errors import HandrailError
from handrail.inputs.json_text import parse_json

_DISCOVERY_TIMEOUT_S = 30


def measure(
    url: str,
    work: Workload,
    load: LoadProfile,
    on_target: Callable[[BenchTarget], None],
    api_key: str | None = None,
) -> tuple[BenchTarget, BenchReport]:
    address = parse_address(url, api_key)
    if work.data is not None:
        parse_json(work.data, allow_nan=True)

    async def run() -> tuple[BenchTarget, BenchReport]:
        target = await _find_target(address, work)
        on_target(target)
        return target, await apply_load(target, load)

    return uvloop.run(run())


async def _find_target(address: BenchUrl, work: Workload) -> BenchTarget:
    try:
        async with asyncio.timeout(_DISCOVERY_TIMEOUT_S):
            if address.scheme.startswith("http"):
                return await find_http_target(address, work)
            from handrail.bench.grpc_calls import find_grpc_target  # gRPC is slow to import

            return await find_grpc_target(address, work)
    except TimeoutError as error:
        raise HandrailError(f"{address.origin} did not answer in {_DISCOVERY_TIMEOUT_S} s.") from error
    except RequestError as error:
        raise HandrailError(f"Cannot learn what {address.origin} serves ({error}).") from error
