"""A tool-calling agent that survives crashes and provider outages, and asks before it deletes a file.

    python examples/agent.py "Tidy up this folder" --folder scratch \\
        --endpoint llama3.2@http://127.0.0.1:11434/v1 \\
        --endpoint gpt-4o-mini@https://api.openai.com/v1@OPENAI_API_KEY

Endpoints are OpenAI-compatible and are tried in order. Stop the program at any point: the same command
with the same `--id` goes on from there. It needs the `openai` package.
"""

import argparse
import json
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import forerun as fr

Message = dict[str, Any]
MAX_TURNS = 20
RISKY = {"delete_file"}


def tool(name: str, description: str, *parameters: str) -> dict[str, Any]:
    schema = {"type": "object", "properties": {each: {"type": "string"} for each in parameters}}
    function = {"name": name, "description": description, "parameters": schema | {"required": [*parameters]}}
    return {"type": "function", "function": function}


TOOLS = [
    tool("list_files", "Lists the files in the folder."),
    tool("delete_file", "Deletes a file from the folder.", "name"),
]


@dataclass(frozen=True)
class Endpoint:
    model: str
    url: str
    key_variable: str = ""  # a workflow's arguments are stored, so this names the key and doesn't hold it


class Model:
    def __init__(self, endpoint: Endpoint) -> None:
        import openai

        key = os.environ[endpoint.key_variable] if endpoint.key_variable else "none"
        self._client = openai.AsyncOpenAI(base_url=endpoint.url, api_key=key, max_retries=0)
        self._model = endpoint.model

    async def chat(self, messages: list[Message]) -> AsyncIterator[Message]:
        """Yields only deltas with text or tool calls, so a failure before the first still fails over."""
        request: Any = {"model": self._model, "messages": messages, "tools": TOOLS, "stream": True}
        async with await self._client.chat.completions.create(**request) as chunks:
            async for chunk in chunks:
                for choice in chunk.choices:
                    if choice.delta.content or choice.delta.tool_calls:
                        yield choice.delta.model_dump(exclude_none=True)


@cache
def models(*endpoints: Endpoint) -> Model:
    candidates = {
        f"{place}-{each.model}": fr.candidate(Model, each) for place, each in enumerate(endpoints, 1)
    }
    return fr.route("agent", candidates, retry=fr.Retry(attempts=2), timeout=120)


@fr.step(speculative=True)  # A reply that a crash throws away does no harm, so it may start early.
async def think(endpoints: list[Endpoint], messages: list[Message]) -> Message:
    text = ""
    calls: dict[int, Message] = {}
    async for delta in models(*endpoints).chat(messages):
        if token := delta.get("content"):
            text += token
            await fr.emit(token)
        for part in delta.get("tool_calls", ()):
            blank = {"id": part.get("id"), "type": "function", "function": {"name": "", "arguments": ""}}
            for field, piece in part.get("function", {}).items():
                calls.setdefault(part["index"], blank)["function"][field] += piece
    return {"role": "assistant", "content": text, **({"tool_calls": [*calls.values()]} if calls else {})}


@fr.step(barrier=True)
def use_tool(folder: Path, name: str, arguments: str) -> str:
    """A model's mistake goes back to it as text."""
    files = sorted(path.name for path in folder.iterdir() if path.is_file())
    if name == "list_files":
        return json.dumps(files)
    if name != "delete_file":
        return f"There is no tool {name}."
    try:
        target = json.loads(arguments)["name"]
    except (ValueError, KeyError, TypeError):
        return 'The arguments must be {"name": "..."}.'
    if target not in files:
        return f"The folder has no file {target}."
    (folder / target).unlink()
    return f"Deleted {target}."


@fr.workflow
async def agent(task: str, folder: Path, endpoints: list[Endpoint]) -> str:
    messages: list[Message] = [{"role": "user", "content": task}]
    for _ in range(MAX_TURNS):
        messages.append(reply := await think(endpoints, messages))
        if "tool_calls" not in reply:
            return str(reply["content"])
        for call in reply["tool_calls"]:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            if name in RISKY and not await fr.suspend({"tool": name, "arguments": arguments}, bool):
                outcome = "The user refused."
            else:
                outcome = await use_tool(folder, name, arguments)
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": outcome})
    return f"Stopped after {MAX_TURNS} turns."


def shown(text: str) -> str:
    """A model's text must not drive the terminal."""
    return "".join(each if each.isprintable() or each in "\n\t" else "?" for each in text)


def follow(run: fr.Run[str]) -> None:
    """Prints the model's tokens, and asks the run's questions whenever those pause."""
    last = None
    while True:
        waits = run.suspensions()  # read first, so that the tokens before a question are printed before it
        try:
            for chunk in run.stream(start=last.index + 1 if last else 0, timeout=0.25):
                if last and (last.step_id, last.execution) != (chunk.step_id, chunk.execution):
                    print("\n[interrupted, so it starts again]" if last.step_id == chunk.step_id else "")
                print(shown(chunk.value), end="", flush=True)
                last = chunk
        except TimeoutError:
            for wait in waits:
                question = shown(f"\nAllow {wait.request['tool']} {wait.request['arguments']}? [y/N] ")
                run.answer(wait.id, input(question).strip().lower() == "y")
        else:
            print()
            return


def endpoint(text: str) -> Endpoint:
    return Endpoint(*text.split("@"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task")
    parser.add_argument("--folder", type=Path, required=True, help="the folder that the agent works in")
    parser.add_argument(
        "--endpoint", type=endpoint, action="append", required=True, metavar="MODEL@URL[@KEY_VARIABLE]"
    )
    parser.add_argument("--id", help="the run's id")
    options = parser.parse_args()
    if not options.folder.is_dir():
        parser.error(f"there is no folder {options.folder}")
    run = agent.options(id=options.id).start(options.task, options.folder.resolve(), options.endpoint)
    print(f"run {run.id}")
    try:
        follow(run)
    except (KeyboardInterrupt, EOFError):
        raise SystemExit(f"\nStopped. To go on, repeat the command with --id {run.id}") from None
    run.result()
