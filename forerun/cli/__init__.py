"""The `forerun` command."""

import atexit
import gc
import io
import sys
from typing import Any

import click

from forerun.cli import (
    conversations,
    engine,
    keeping,
    queues,
    reading,
    routes,
    running,
    schedules,
    serve,
    upkeep,
    writing,
)
from forerun.cli.common import Exit, exit_code
from forerun.cli.terminal import line, note
from forerun.errors import ForerunError


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        """Every failure ends as one line and an exit code."""
        if isinstance(sys.stdout, io.TextIOWrapper):
            # Users' text may not fit the locale's encoding.
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            usage = (error.ctx or ctx).command_path
            note(f"error: {line(error.format_message())} See `{usage} --help`.")
            ctx.exit(Exit.BAD_INPUT)
        except ForerunError as error:
            note(f"error: {line(error)}")
            ctx.exit(exit_code(error))
        except KeyboardInterrupt:
            ctx.exit(Exit.INTERRUPTED)


@click.group(cls=_Commands, context_settings={"max_content_width": 110})
@click.version_option(package_name="forerun")
def main() -> None:
    """Runs, inspects and repairs durable workflows."""


for _command in (
    running.run,
    engine.up,
    engine.down,
    reading.ls,
    reading.show,
    reading.history,
    reading.inbox,
    writing.send,
    conversations.call,
    conversations.state,
    writing.answer,
    writing.wake,
    writing.cancel,
    writing.kill,
    upkeep.retry,
    upkeep.fork,
    upkeep.upgrade,
    routes.routes,
    queues.queues,
    schedules.schedules,
    keeping.delete,
    keeping.prune,
    keeping.encrypt,
    serve.serve,
):
    main.add_command(_command)

# Collecting what the imports have made, as Python does at exit, would be a tenth of a command's time.
atexit.register(gc.freeze)
