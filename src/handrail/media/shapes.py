"""The shapes of picture that are safe to hand to a model's processor."""

from handrail.core.errors import HandrailError
from handrail.core.limits import MAX_ASPECT_RATIO


def check_aspect_ratio(width: int, height: int) -> None:
    """Many processors scale the short side up before they crop, so a thin strip would take gigabytes."""
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        found = f"The picture is {width}x{height}"
        raise HandrailError(f"{found}; one side may be at most {MAX_ASPECT_RATIO} times the other.")
