"""Stands in for one of Ray's servers until someone connects to its port, and then becomes that server.

It runs as a script, and imports little, since most programs never wake it. Connections wait in the
listener's backlog while the server starts, so a client sees only a slow first answer.
"""

import importlib
import json
import os
import runpy
import select
import socket
import sys
from typing import Any


def _hand_over(listener: socket.socket) -> None:
    """Ray's servers can't be given a socket, so the one that they bind to our port turns into ours."""
    port, bind = listener.getsockname()[1], socket.socket.bind

    def bind_or_adopt(self: socket.socket, address: Any) -> None:
        if self.family != listener.family or address[1] != port:
            return bind(self, address)
        os.dup2(listener.fileno(), self.fileno(), inheritable=False)
        listener.close()
        del socket.socket.bind  # This uncovers the method that the class inherits.
        return None

    socket.socket.bind = bind_or_adopt  # type: ignore[method-assign, assignment]


def _ask_no_cloud() -> None:
    """The file that keeps the dashboard from metadata addresses is temporary, and may be gone by now."""
    usage = importlib.import_module("ray._common.usage.usage_lib")
    vars(usage)["get_cloud_from_metadata_requests"] = lambda: "unknown"


def main(address: tuple[str, int], companions: list[list[str]], command: list[str]) -> None:
    """`command` is the server's script with its arguments. `companions` are programs to start with it."""
    listener = socket.create_server(address, backlog=socket.SOMAXCONN)
    # Its input is a pipe from the raylet or the program, and closes when that dies.
    if sys.stdin in select.select([listener, sys.stdin], [], [])[0]:
        return
    for companion in companions:
        os.posix_spawn(companion[0], companion, os.environ)
    _hand_over(listener)
    sys.argv = command
    sys.path.insert(0, os.path.dirname(command[0]))
    _ask_no_cloud()
    runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    main((sys.argv[1], int(sys.argv[2])), json.loads(sys.argv[3]), sys.argv[4:])
