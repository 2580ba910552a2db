"""The console and the Playground: static files, which call the API like any other client."""

import asyncio
import functools
import gzip
import hashlib
import mimetypes
from pathlib import Path

from fastapi import Request, Response
from fastapi.responses import RedirectResponse
from starlette.staticfiles import StaticFiles

import metric_broker
from metric_broker.server.http.bundler import bundle_modules, bundle_styles
from metric_broker.server.http.routing import Routes

routes = Routes("", "Pages")
_page = functools.partial(routes.router.api_route, methods=["GET", "HEAD"], include_in_schema=False)

_WEB_DIRECTORY = Path(metric_broker.__file__).with_name("web")
_WEB = StaticFiles(directory=_WEB_DIRECTORY)
_POLICY = (
    "default-src 'none'; script-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; style-src 'self'"
)
# With no-cache a browser revalidates each time and mostly gets a 304, so an upgrade never mixes old and new modules.
_HEADERS = {"Cache-Control": "no-cache", "X-Content-Type-Options": "nosniff", "Referrer-Policy": "no-referrer"}

# Windows' registry may call .js plain text, which browsers reject as a module.
mimetypes.add_type("text/javascript", ".js")


async def _serve_file(request: Request, path: str) -> Response:
    response = await _WEB.get_response(path, request.scope)
    response.headers.update({**_HEADERS, "Content-Security-Policy": _POLICY})
    return response


@_page("/")
@_page("/me/metric")
async def redirect_to_console() -> Response:
    return RedirectResponse("/me/metric/")


@_page("/playground/metric")
async def redirect_to_playground() -> Response:
    return RedirectResponse("/playground/metric/")


@_page("/me/metric/{page:path}")
async def serve_console(request: Request) -> Response:
    return await _serve_file(request, "console/index.html")


@_page("/playground/metric/")
@_page("/playground/metric/{group}")
async def serve_playground(request: Request) -> Response:
    return await _serve_file(request, "playground/index.html")


@functools.lru_cache(maxsize=4)
def _build_bundle(entry_path: Path, modification_times: tuple[int, ...]) -> tuple[bytes, bytes, str]:
    """Return the bundle, its gzipped form and its ETag. `modification_times` only keys the cache."""
    bundle = bundle_modules if entry_path.suffix == ".js" else bundle_styles
    content = bundle(entry_path).encode()
    return content, gzip.compress(content, compresslevel=3), f'W/"{hashlib.sha256(content).hexdigest()[:32]}"'


def _get_current_bundle(page: str, suffix: str) -> tuple[bytes, bytes, str]:
    modification_times = tuple(path.stat().st_mtime_ns for path in _WEB_DIRECTORY.rglob(f"*{suffix}"))
    return _build_bundle(_WEB_DIRECTORY / page / f"main{suffix}", modification_times)


@_page("/static/console/bundle.js")
@_page("/static/console/bundle.css")
@_page("/static/playground/bundle.js")
@_page("/static/playground/bundle.css")
async def serve_bundle(request: Request) -> Response:
    path = Path(request.url.path)
    content, compressed, etag = await asyncio.to_thread(_get_current_bundle, path.parent.name, path.suffix)
    headers = {**_HEADERS, "ETag": etag, "Vary": "Accept-Encoding"}
    if etag in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    if "gzip" in request.headers.get("accept-encoding", ""):
        content, headers["Content-Encoding"] = compressed, "gzip"
    return Response(content, headers=headers, media_type=mimetypes.types_map[path.suffix])


@_page("/static/{path:path}")
async def serve_asset(request: Request, path: str) -> Response:
    return await _serve_file(request, path)
