"""Text arguments. Triton's native code takes bytes for them too, and a BYTES input gives a model bytes."""


def as_text(value: object, subject: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    raise TypeError(f"{subject} must be a str or bytes, not {type(value).__name__}.")
