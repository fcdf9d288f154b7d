"""Decides who may make each request, before any of its body is read."""

import hmac
import ipaddress
import logging
import re
from dataclasses import dataclass
from urllib.parse import quote, urlsplit

from fastapi import Response
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forerun.web.replies import problem
from forerun.workflows.vm.hooks import GENERATED_PREFIX

log = logging.getLogger("forerun.web")

# Workflows can't choose a token with this prefix, so one of this shape is never guessable.
_WEBHOOK = re.compile(rf"/hooks/{GENERATED_PREFIX}[0-9a-f]{{32}}")
_PAGE = re.compile(r"/|/static/[\w-]+\.\w+|/openapi\.json")
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = [
    (b"content-security-policy", _POLICY.encode()),
    (b"referrer-policy", b"no-referrer"),
    (b"x-content-type-options", b"nosniff"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]


@dataclass
class Guard:
    app: ASGIApp
    token: str | None
    hosts: frozenset[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        # Routes match the path as it was sent, so that an id can hold an escaped slash.
        path = quote(scope["raw_path"], safe="/%")

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
                if scope["method"] == "POST":
                    log.info("POST %s %d", _without_secrets(path, message["status"]), message["status"])
            await send(message)

        app = self._refusal(path, Headers(scope=scope)) or self.app
        return await app({**scope, "path": path}, receive, send_with_headers)

    def _refusal(self, path: str, headers: Headers) -> Response | None:
        if _WEBHOOK.fullmatch(path):
            return None
        if not self._knows(headers.get("host", "")):
            return problem(421, "this server doesn't answer to that host name. Name it with --allow-host")
        if _PAGE.fullmatch(path):
            return None
        if _is_cross_site(headers):
            return problem(403, "requests from other sites' pages are refused")
        if not self._is_authorised(headers):
            why = ". Only a generated hook token is enough by itself" if path.startswith("/hooks/") else ""
            return problem(401, f"send the server's token as `Authorization: Bearer TOKEN`{why}")
        return None

    def _knows(self, host: str) -> bool:
        """DNS rebinding needs a name, so any bare address will do."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self.hosts or bool(ipaddress.ip_address(name))
        except ValueError:
            return False

    def _is_authorised(self, headers: Headers) -> bool:
        if self.token is None:
            return True
        scheme, _, given = headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), self.token.encode())


def _is_cross_site(headers: Headers) -> bool:
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2] != headers.get("host")


def _without_secrets(path: str, status: int) -> str:
    """A mistyped path may hold a token anywhere, so only a run's path that worked is spelled out."""
    if path.startswith("/api/runs/") and status < 400:
        return path
    return next((f"{start}..." for start in ("/hooks/", "/api/") if path.startswith(start)), "...")
