"""Commands to suggest, quoted so that they can be pasted into a shell."""

import json
import os
import re
import shlex
from dataclasses import dataclass
from typing import Any

from forerun.cli.terminal import UNSAFE
from forerun.storage.log.store import sqlite_path
from forerun.views.shapes import Json, Wait

_PASSWORD = re.compile(r"://[^/@]*:.*@|password=", re.DOTALL)
_SAMPLES = {"boolean": True, "string": "text", "null": None}
_SAMPLE_NODES = 200


@dataclass(frozen=True)
class Hints:
    """Words the commands that a message suggests, for the store that this command was given."""

    store: str | None  # This is as the user gave it to this command.

    def command(self, name: str, *arguments: str, options: tuple[str, ...] = ()) -> str:
        if self.store:
            secret = not sqlite_path(self.store) and _PASSWORD.search(self.store)
            options = (*options, "--store", "STORE_URL" if secret else self.store)
        if any(argument.startswith("-") for argument in arguments):
            return " ".join(map(quote, ("forerun", name, *options, "--", *arguments)))
        return " ".join(map(quote, ("forerun", name, *arguments, *options)))

    def ending(self, run_id: str, wait: Wait) -> str | None:
        """The command that would end a wait of `reports.waits`."""
        match wait["kind"]:
            case "suspension":
                return self.command("answer", run_id, wait["id"], json.dumps(sample(wait["schema"])))
            case "hook":
                return self.command("send", run_id, wait["name"], json.dumps(sample(wait["schema"])))
            case "timer" if wait["name"] == "sleep":
                return self.command("wake", run_id, options=("--only", wait["id"]))
            case "retry":
                return self.command("wake", run_id, options=("--only", wait["id"]))
            case "run":
                return self.command("show", wait["run_id"])
            case "engine":
                return self.command("up")
            case "stalled":
                return self.command("upgrade", run_id, "FILE.py:NAME")
        return None


def quote(word: str) -> str:
    if not UNSAFE.search(word):
        return shlex.quote(word)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"


def sample(schema: Any) -> Any:
    """A value in the schema's shape, for a person to edit. Patterns and formats are not followed."""
    return _Sampler(schema).of(schema)


class _Sampler:
    def __init__(self, root: Any) -> None:
        self._root = root
        self._left = _SAMPLE_NODES  # This bounds the work on a recursive schema.

    def of(self, schema: Any) -> Any:
        self._left -= 1
        if not isinstance(schema, dict) or self._left < 0:
            return None
        if "$ref" in schema:
            return self.of(self._follow(schema["$ref"]))
        if "const" in schema:
            return schema["const"]
        if choices := schema.get("enum") or schema.get("examples"):
            return choices[0]
        if branches := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
            return self.of(branches[0])
        return self._typed(schema)

    def _typed(self, schema: Json) -> Any:
        kind = schema.get("type", "object" if "properties" in schema else "null")
        kind = kind[0] if isinstance(kind, list) else kind
        if kind == "object":
            fields = schema.get("properties", {})
            return {name: self.of(fields.get(name)) for name in schema.get("required") or fields}
        if kind == "array":
            least = min(int(schema.get("minItems", 0)), _SAMPLE_NODES)
            return [self.of(item) for item in schema.get("prefixItems", [schema.get("items")] * least)]
        if kind in ("integer", "number"):
            return schema.get("minimum", schema.get("maximum", schema.get("exclusiveMinimum", 0) + 1))
        return _SAMPLES.get(kind)

    def _follow(self, reference: str) -> Any:
        found = self._root
        for part in reference.split("/")[1:]:
            found = found.get(part) if isinstance(found, dict) else None
        return found
