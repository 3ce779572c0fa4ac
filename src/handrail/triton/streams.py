"""The refusal of a caller that can take only one response, by a model that may give any number."""

from handrail.core.errors import ErrorCode, HandrailError
from handrail.core.requests import TensorRequest


class NeedsStreamError(HandrailError):
    def __init__(self, cause: str) -> None:
        ways = "a gRPC stream, generate_stream, or exec(decoupled=True)"
        # The first words are those of Triton's HTTP and gRPC refusals, which clients match on.
        rule = "This call doesn't support models with decoupled transaction policy."
        super().__init__(f"{rule} {cause}, so it needs a streaming call: {ways}.", ErrorCode.UNSUPPORTED)
        self.cause = cause


def require_stream(request: TensorRequest, cause: str) -> None:
    if not request.takes_stream:
        raise NeedsStreamError(cause)
