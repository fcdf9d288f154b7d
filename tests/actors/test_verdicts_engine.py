"""Verdicts on a real engine: racing senders, and a process that dies between storing and judging."""

import os
import signal
from pathlib import Path
from typing import Annotated

import pytest
from pydantic import AfterValidator
from store_kit import at_once

import forerun as fr

pytestmark = pytest.mark.usefixtures("engine")


def even(number):
    if number % 2:
        raise ValueError("it must be even")
    return number


def dies_once(path):
    if not Path(path).exists():
        Path(path).touch()
        os.kill(os.getpid(), signal.SIGKILL)
    raise ValueError("it is refused after a crash")


@fr.workflow
async def asks(crashing: bool):
    return await fr.suspend(
        "?", Annotated[str, AfterValidator(dies_once)] if crashing else Annotated[int, AfterValidator(even)]
    )


def test_of_racing_answers_exactly_one_is_accepted():
    run = asks.start(False)
    wait = run.next_suspension()

    def tries(value):
        try:
            return run.answer(wait.id, value)
        except fr.AnswerRefused:
            return "refused"

    told = at_once(*(lambda value=value: tries(value) for value in range(8)))
    assert told == ["accepted" if value == run.result() else "refused" for value in range(8)]
    assert run.result() % 2 == 0


def test_a_verdict_outlasts_the_death_of_its_judge(tmp_path, monkeypatch):
    monkeypatch.setattr("forerun.client.sending.VERDICT_SECONDS", 120)
    run = asks.start(True)
    wait = run.next_suspension()
    with pytest.raises(fr.AnswerRefused, match="after a crash"):
        run.answer(wait.id, str(tmp_path / "died"))
    assert run.suspensions() == [wait]
