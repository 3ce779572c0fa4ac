"""The refusal of a caller that can take only one response, by a model that may give any number."""

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.requests import TensorRequest


def require_stream(request: TensorRequest, cause: str) -> None:
    if not request.takes_stream:
        raise HandrailError(
            f"{cause}, so it needs a streaming call: "
            "a gRPC stream, generate_stream, or exec(decoupled=True).",
            ErrorCode.UNSUPPORTED,
        )
