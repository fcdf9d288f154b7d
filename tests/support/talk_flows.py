"""A chat for the tests of conversations over HTTP, on the command line and on Ray."""

from dataclasses import dataclass

import harness

import forerun as fr


@dataclass
class Answer:
    text: str
    turn: int


@fr.step
async def answer(text):
    """`wait:FOLDER` leaves a mark there, and waits for that folder's gate."""
    if text.startswith("wait:"):
        harness.mark(f"{text[5:]}/marks", "asked")
        await harness.gate(f"{text[5:]}/gate")
    return text.upper()


@fr.workflow
async def chat():
    history = []
    async for request in fr.hook("say", str, reply=Answer):
        history.append(request.value)
        reply = Answer(await answer(request.value), len(history))
        fr.set_state(history)
        request.reply(reply)
        if request.value.startswith("bye"):
            break
    return history
