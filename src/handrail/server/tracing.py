"""Whether OpenTelemetry's variables ask for traces. Unless they do, none of it is imported."""

import logging
import os

from handrail.server.reporter import RequestTracer
from handrail.system.installation import install_command

logger = logging.getLogger("handrail")


def otlp_endpoint() -> str:
    return _read("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or _read("OTEL_EXPORTER_OTLP_ENDPOINT")


def start_tracing() -> RequestTracer | None:
    """A fault in the variables costs the traces and not the service, as a platform may set them for all."""
    names = _read("OTEL_TRACES_EXPORTER") or ("otlp" if otlp_endpoint() else "none")
    exporters = [name for name in map(str.strip, names.lower().split(",")) if name not in ("", "none")]
    if not exporters or _read("OTEL_SDK_DISABLED").lower() == "true":
        return None
    try:
        from handrail.server.spans import SpanTracer

        return SpanTracer([_choose_otlp() if name == "otlp" else name for name in exporters])
    except ImportError:
        remedy = install_command("otel")
        logger.warning("OpenTelemetry's variables are set, but traces need the 'otel' extra: %s", remedy)
    except Exception as error:
        logger.warning("OpenTelemetry's variables are wrong, so no traces are sent: %s", error)
    return None


def _choose_otlp() -> str:
    """The SDK's name for the exporter. With no protocol given, OTLP's port for gRPC means that."""
    protocol = _read("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or _read("OTEL_EXPORTER_OTLP_PROTOCOL")
    protocol = protocol or ("grpc" if otlp_endpoint().rstrip("/").endswith(":4317") else "http/protobuf")
    if protocol not in ("grpc", "http/protobuf"):
        raise ValueError(f"the OTLP protocol must be grpc or http/protobuf, and is {protocol}.")
    return "otlp_proto_grpc" if protocol == "grpc" else "otlp_proto_http"


def _read(name: str) -> str:
    return os.environ.get(name, "").strip()
