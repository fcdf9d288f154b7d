"""Puts the API and the page together. They serve the store that `init` chose."""

from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI, HTTPException, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException as RoutingError

from forerun.client.workflow import Workflow
from forerun.errors import ForerunError, InvalidInput
from forerun.web import conversations, queues, reading, schedules, streams, writing
from forerun.web.guard import Guard
from forerun.web.replies import Problem, explain

_STATIC = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


def make_app(
    token: str | None,
    max_body: int,
    hosts: Iterable[str] = (),
    stopping: Callable[[], bool] = bool,
    workflows: Sequence[Workflow[..., Any]] = (),
) -> FastAPI:
    """A request may start one of the `workflows`, by its name."""
    app = FastAPI(
        title="Forerun",
        version=version("forerun"),
        docs_url=None,  # Both documentation pages would load scripts from other sites.
        redoc_url=None,
        redirect_slashes=False,
        # Traces and logs would export request paths, which hold hook tokens.
        telemetry={"tracing": False, "logs": False},
        responses={"4XX": {"model": Problem}, 503: {"model": Problem}},
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.max_body, app.state.stopping = max_body, stopping
    app.state.workflows = {each.name: each for each in workflows}
    if len(app.state.workflows) < len(workflows):
        raise InvalidInput("the workflows that a server starts must have different names")
    app.add_middleware(Guard, token=token, hosts=frozenset(map(str.lower, ("localhost", *hosts))))
    for kind in (ForerunError, RoutingError, RequestValidationError):
        app.add_exception_handler(kind, explain)
    for module in (conversations, reading, streams, writing, queues, schedules):
        app.include_router(module.router)
    _add_page(app)
    _describe_token(app)
    return app


def _add_page(app: FastAPI) -> None:
    files = {path.name: path for path in _STATIC.iterdir() if path.suffix in _TYPES}

    @app.get("/static/{name}", include_in_schema=False)
    def asset(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        return Response(files[name].read_bytes(), media_type=_TYPES[files[name].suffix])

    @app.get("/", include_in_schema=False)
    def page() -> Response:
        return asset("index.html")


def _describe_token(app: FastAPI) -> None:
    """The guard checks it outside FastAPI, which therefore can't know."""
    document = app.openapi()
    document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"token": []}]
    document["paths"]["/hooks/{token}"]["post"]["security"] = [{}, {"token": []}]
    app.openapi = lambda: document  # type: ignore[method-assign]
