"""The `[[keys]]` of a settings file, and their secrets. No message quotes a secret."""

import codecs
import difflib
import os
import re
from pathlib import Path
from typing import Any

from handrail.core.errors import HandrailError
from handrail.inputs.json_text import as_utf8
from handrail.settings.declarations.server import KEY_VARIABLE
from handrail.settings.options import AccessOptions, ApiKey

_SOURCES = ("secret", "secret-env", "secret-file")
_FIELDS = ("name", *_SOURCES, "admin", "models")
_NAME = re.compile(r"\w[\w.@-]{0,63}")  # it stands in log lines and labels
_UNNAMED = re.compile(r"key-[0-9]+")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_SECRET = re.compile(rb"[!-~]+")


def read_key(table: dict[str, Any], folder: Path) -> ApiKey:
    """Paths start from `folder`. No secret is looked for, as only a server needs one."""
    for unknown in (name for name in table if name not in _FIELDS):
        nearest = difflib.get_close_matches(unknown.lower().replace("_", "-"), _FIELDS, n=1)
        if nearest:
            raise HandrailError(f"a key has no field '{unknown}'; did you mean '{nearest[0]}'?")
        # What resembles no field may be a secret on the wrong side of its '='.
        raise HandrailError(
            f"a key has only the fields {', '.join(_FIELDS)}; other settings go above the first [[keys]]."
        )
    if not isinstance(is_admin := table.get("admin", False), bool):
        raise HandrailError("admin takes true or false.")
    models = _read_models(table["models"]) if "models" in table else None
    if is_admin and models:
        raise HandrailError("an admin can load any code, and so reach every model; remove admin or models.")
    secret, variable, file = _read_sources(table)
    path = str(folder / os.path.expanduser(file)) if file else ""  # noqa: PTH111 (pathlib raises on ~nobody)
    return ApiKey(_read_name(table.get("name")), secret, variable, path, is_admin, models)


def _read_name(name: object) -> str:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise HandrailError('it needs a name of up to 64 letters, digits and "._@-", as in name = "ada".')
    if _UNNAMED.fullmatch(name):
        raise HandrailError("names such as key-1 are those of the keys of --api-key; choose another.")
    return name


def _read_models(value: Any) -> tuple[str, ...]:
    names = value if isinstance(value, list) else [value]
    if not (names and all(isinstance(name, str) and name for name in names)):
        raise HandrailError('models takes names, as in models = ["chat"]; leave it out to allow every model.')
    return tuple(names)


def _read_sources(table: dict[str, Any]) -> list[str]:
    given = [source for source in _SOURCES if source in table]
    if len(given) != 1:
        raise HandrailError(f"it needs exactly one of {', '.join(_SOURCES)}.")
    if not (isinstance(text := table[given[0]], str) and text and "\0" not in text):
        raise HandrailError(f"{given[0]} takes a string that is not empty, in quotes.")
    if "secret-env" in table and not _VARIABLE.fullmatch(text):
        raise HandrailError('secret-env takes the name of a variable, as in secret-env = "ADA_KEY".')
    if table.get("secret-env") == KEY_VARIABLE:
        raise HandrailError(f"the keys in {KEY_VARIABLE} have every right; give secret-env another variable.")
    return [table.get(source, "") for source in _SOURCES]


class KeySecrets:
    """Takes each variable that it reads out of the environment, which every child process would inherit."""

    def __init__(self) -> None:
        self._variables: dict[str, str] = {}

    def read(self, access: AccessOptions) -> dict[bytes, ApiKey]:
        """Every key, by its secret. Those of --api-key have every right, and are named by their order."""
        unnamed = enumerate(dict.fromkeys(access.api_keys), start=1)
        keys = {secret.encode(): ApiKey(f"key-{number}", is_admin=True) for number, secret in unnamed}
        for key in access.named_keys:
            if not _SECRET.fullmatch(secret := self._secret_of(key)):
                raise HandrailError(
                    f"The secret of the key '{key.name}' must be printable ASCII with no spaces, "
                    "as it travels in a header."
                )
            if (other := keys.setdefault(secret, key)) is not key:
                raise HandrailError(f"The keys '{other.name}' and '{key.name}' have the same secret.")
        return keys

    def _secret_of(self, key: ApiKey) -> bytes:
        """A message names neither the file nor the variable, in whose place the secret may have been put."""
        if key.file:
            try:
                secret = as_utf8(Path(key.file).read_bytes()).removeprefix(codecs.BOM_UTF8).strip()
            except OSError as error:
                cause = error.strerror
                raise HandrailError(
                    f"Cannot read the secret-file of the key '{key.name}': {cause}."
                ) from None
            absence = "secret-file of the key '{}' is empty"
        elif key.variable:
            if key.variable in os.environ:
                self._variables[key.variable] = os.environ.pop(key.variable)
            secret = os.fsencode(self._variables.get(key.variable, "")).strip()
            absence = "variable in the secret-env of the key '{}' is unset or empty"
        else:
            return key.secret.encode()
        if not secret:
            raise HandrailError(f"The {absence.format(key.name)}.")
        return secret
