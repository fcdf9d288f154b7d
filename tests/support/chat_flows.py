"""Chats that keep their history in each way, and in each shape, that programs do."""

import random
from dataclasses import dataclass, replace

from pydantic import BaseModel

import forerun as fr

PROMPT = random.Random(0).randbytes(1500).hex()


class Turn(BaseModel):
    role: str
    content: str


@dataclass
class Session:
    turns: int
    prompt: str
    questions: list[str]
    answers: list[str]
    last_words: str


def text_of(turn, size):
    """It doesn't compress, and no two turns share any."""
    return random.Random(f"turn {turn}").randbytes(size // 2).hex()


def _session(history, text):
    history = history or Session(0, PROMPT, [], [], "")
    half = len(text) // 2
    lists = {"questions": [*history.questions, text[:half]], "answers": [*history.answers, text[half:]]}
    return replace(history, turns=history.turns + 1, last_words=text[-20:], **lists)


SHAPES = {
    "strings": lambda history, text: [*(history or ()), text],
    "dicts": lambda history, text: [*(history or ()), {"role": "user", "content": text}],
    "models": lambda history, text: [*(history or ()), Turn(role="user", content=text)],
    "session": _session,
    "string": lambda history, text: f"{history or ''}{text}\n",
    "window": lambda history, text: [*(history or ())[-19:], text],
    "newest first": lambda history, text: [text, *(history or ())],
}


def expected(shape, turns, size):
    history = None
    for turn in range(turns):
        history = SHAPES[shape](history, text_of(turn, size))
    return history


@fr.step
async def extended(shape, history, text):
    return SHAPES[shape](history, text)


@fr.workflow
async def chat(shape, ways, history=None):
    """Each message is a turn, and an empty one ends the chat."""
    async for text in fr.hook("say"):
        if not text:
            break
        history = await extended(shape, history, text) if "step" in ways else SHAPES[shape](history, text)
        if "state" in ways:
            fr.set_state({"history": history, "last": text[:8]})
        if "continue" in ways:
            fr.continue_as_new(shape, ways, history)
    return history
