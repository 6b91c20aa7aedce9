"""Host, origin, route, token and size checks for both servers, applied before the request body is read."""

import re
import socket
from collections.abc import Callable
from typing import NamedTuple

import uvicorn
from starlette.datastructures import URL, Headers, MutableHeaders
from starlette.responses import JSONResponse, RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from renalkit.server.credentials import Credentials
from renalkit.utils.errors import InputError, require_between

LOOPBACK_HOSTS = ("127.0.0.1", "localhost")
MAX_UPLOAD_MB = 2048  # Content-Length on upload routes.
MAX_REQUEST_MB = 1  # Content-Length on all other routes.
AUTHORIZED_KEY = "renalkit.has_path_token"  # In the scope of a request: whether its path began with the token.
NEVER_MATCHES = re.compile("(?!)")


class Routes(NamedTuple):
    """The allowed routes. Each pattern matches an HTTP method and a path, such as "GET /info"."""

    standard: re.Pattern[str]
    uploads: re.Pattern[str] = NEVER_MATCHES
    unauthenticated: re.Pattern[str] = NEVER_MATCHES  # Login routes, which require no token.


def open_listener(host: str, port: int) -> socket.socket:
    """Return a listening TCP socket on `host:port`. Raise InputError if it cannot be bound."""
    require_between("port", port, 0, 65_535, is_integer=True)
    try:
        return socket.create_server((host, port))
    except OSError as error:
        raise InputError(f"Cannot listen on {host}:{port} ({error.strerror}). Choose another --port.") from error


def run_server(app: "RequestGuardMiddleware", listener: socket.socket) -> None:
    uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none", proxy_headers=False)).run([listener])


class RequestGuardMiddleware:
    """ASGI middleware that rejects disallowed HTTP requests and runs a callback at shutdown."""

    def __init__(
        self, app: ASGIApp, routes: Routes, credentials: Credentials, on_shutdown: Callable[[], object]
    ) -> None:
        """Wrap `app`.

        Args:
            app: ASGI application that receives the accepted requests.
            routes: Allowed routes. Any other route returns 404.
            credentials: A request must have the token as its first path segment, or a valid bearer token.
            on_shutdown: Called after `app` has shut down, before the ASGI server is notified.
        """
        self._app, self._routes, self._credentials, self._on_shutdown = app, routes, credentials, on_shutdown

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        first_segment, slash, remainder = scope.get("path", "/")[1:].partition("/")
        prefix = f"/{first_segment}" if self._credentials.matches_token(first_segment) else ""

        async def send_with_hooks(message: Message) -> None:
            if message["type"] == "lifespan.shutdown.complete":
                self._on_shutdown()
            elif message["type"] == "http.response.start" and "location" in (headers := MutableHeaders(scope=message)):
                location = URL(headers["location"])
                headers["location"] = str(location.replace(path=prefix + location.path))
            await send(message)

        app = self._app
        if scope["type"] == "http":
            scope = {**scope, "path": f"/{remainder}" if prefix else scope["path"], AUTHORIZED_KEY: bool(prefix)}
            if prefix and not slash:  # The pages use relative URLs.
                app = RedirectResponse("/")
            elif rejection := self._check_request(scope):
                app = JSONResponse({"detail": rejection[1]}, rejection[0])
        await app(scope, receive, send_with_hooks)

    def _check_request(self, scope: Scope) -> tuple[int, str] | None:
        """Return the HTTP status code and message to reject the request with, or None to accept it."""
        headers, route = Headers(scope=scope), f"{scope['method']} {scope['path']}"
        host = headers.get("host", "")
        if self._credentials.password is None and re.sub(r":\d+$", "", host) not in LOOPBACK_HOSTS:
            return 403, "The Host header must be 127.0.0.1 or localhost."
        is_cross_origin = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
        if is_cross_origin or headers.get("origin", f"http://{host}") != f"http://{host}":
            return 403, "Requests from other web pages are refused."
        scheme, _, bearer_token = headers.get("authorization", "").partition(" ")
        is_authorized = scope[AUTHORIZED_KEY] or (scheme == "Bearer" and self._credentials.accepts(bearer_token))
        if not is_authorized and not self._routes.unauthenticated.fullmatch(route):
            return 401, "Use the whole address that the server printed, or log in with its token as the password."
        if not any(pattern.fullmatch(route) for pattern in self._routes):
            return 404, "renalkit does not serve this route."
        if "transfer-encoding" in headers:
            return 411, "Send the request with a Content-Length."
        limit_mb = MAX_UPLOAD_MB if self._routes.uploads.fullmatch(route) else MAX_REQUEST_MB
        if int(headers.get("content-length", "0")) > limit_mb * 2**20:
            return 413, f"The request is over the limit of {limit_mb:,} MB. Put large studies in the studies directory."
        return None
