"""The page's files. They are the same on every server, so anyone may read them."""

from pathlib import Path

from starlette.responses import RedirectResponse, Response

from handrail.protocols.http import Request, error_response

_FOLDER = Path(__file__).with_name("static")
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_ASSETS = {f"/ui/{file.name}": file for file in _FOLDER.iterdir() if file.suffix in _MEDIA_TYPES}

FILE_PATHS = frozenset({"/ui", "/ui/", *_ASSETS})

_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' blob:",
    "media-src blob:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these two, the browser refuses to turn any string into markup or code.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "cache-control": "no-cache",
    "content-security-policy": "; ".join(_POLICY),
    "cross-origin-opener-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "x-frame-options": "DENY",
}


async def send_page(request: Request) -> Response:
    return Response((_FOLDER / "index.html").read_bytes(), media_type="text/html", headers=_HEADERS)


async def redirect_to_page(request: Request) -> Response:
    """The page's links are relative to /ui. So is this, as a proxy may have put a prefix before it."""
    return RedirectResponse("../ui")


async def send_asset(request: Request) -> Response:
    path = request.path
    if file := _ASSETS.get(path):
        return Response(file.read_bytes(), media_type=_MEDIA_TYPES[file.suffix], headers=_HEADERS)
    return error_response(f"Not Found: {request.method} {path}", 404)
