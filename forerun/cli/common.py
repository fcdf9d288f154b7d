"""What all commands share: `--store`, `--json` and the exit codes."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from enum import IntEnum
from functools import wraps
from typing import Any

import click

from forerun import errors
from forerun.cli.hints import Hints
from forerun.cli.terminal import note
from forerun.client.setup import Client, init, shutdown
from forerun.storage.db.keys import chosen_keys
from forerun.storage.log.store import Store, open_store, resolve_url
from forerun.views import reports


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    BAD_INPUT = 2
    NOT_FOUND = 3
    REFUSED = 4
    UNAVAILABLE = 5
    CANCELLED = 6
    STALLED = 7
    INTERRUPTED = 130


EXIT_BY_STATUS = {
    "completed": Exit.OK,
    "failed": Exit.FAILED,
    "cancelled": Exit.CANCELLED,
    "stalled": Exit.STALLED,
}
_NEGATIVE_NUMBER = re.compile(r"-\.?\d")

address_option = click.option(
    "--address", metavar="ADDRESS", help="The Ray cluster to use. Default: RAY_ADDRESS, else a private Ray."
)


def exit_code(error: errors.ForerunError) -> Exit:
    if isinstance(error, errors.NotFound):
        return Exit.NOT_FOUND
    if isinstance(error, errors.InvalidInput | errors.DefinitionError):
        return Exit.BAD_INPUT
    return Exit.UNAVAILABLE if isinstance(error, errors.StoreError | errors.EngineError) else Exit.REFUSED


@dataclass(frozen=True)
class Invocation:
    """One use of a command: its store, and how it prints."""

    store: str | None
    as_json: bool

    @property
    def hints(self) -> Hints:
        return Hints(self.store)

    @property
    def names_store(self) -> bool:
        """A store that was named must exist, so that a typing error doesn't pass for an empty store."""
        return bool(self.store or os.environ.get("FORERUN_STORE"))

    @contextmanager
    def reading(self) -> Iterator[Store]:
        with closing(open_store(resolve_url(self.store), create=False, keys=chosen_keys())) as store:
            yield store

    @contextmanager
    def client(self, address: str | None = None, start_engine: bool = False, **more: Any) -> Iterator[Client]:
        client = init(self.store, address=address, start_engine=start_engine, **more)
        try:
            yield client
        finally:
            shutdown()

    def print(self, data: Any, text: Callable[[], str] | str, one_line: bool = False) -> None:
        """Prints `data` under `--json`, and otherwise `text`, which must be safe for a terminal."""
        if self.as_json:
            click.echo(json.dumps(data, indent=None if one_line else 2))
        elif shown := text() if callable(text) else text:
            click.echo(shown)

    def warn_if_no_engine(self, client: Client) -> None:
        if client.access.call(reports.engine) is None:
            note(f"No engine is running. This is stored, and goes on at the next: {self.hints.command('up')}")


class _TakesValues(click.Command):
    """Its arguments may be negative numbers, which click would read as options."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # Unknown options are let through only once a strict parse has found no others.
        self.make_parser(ctx).parse_args(["0" if _NEGATIVE_NUMBER.match(arg) else arg for arg in args])
        ctx.ignore_unknown_options = True
        return super().parse_args(ctx, args)


def command(fn: Callable[..., None]) -> click.Command:
    """Makes a command that takes `--store` and `--json`, and passes them on as an `Invocation`."""

    @wraps(fn)
    def invoke(store: str | None, as_json: bool, **options: Any) -> None:
        fn(Invocation(store, as_json), **options)

    made = click.command(cls=_TakesValues)(invoke)
    made.params += [
        click.Option(["--store"], metavar="URL", help="Default: FORERUN_STORE, else .forerun/forerun.db."),
        click.Option(["--json", "as_json"], is_flag=True, help="Print JSON."),
    ]
    return made
