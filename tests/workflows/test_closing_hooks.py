"""Closing a hook."""

import pytest
from conversation_kit import at_gate, calling, let_one_pass, user
from conversation_kit import fresh_chat as fresh_chat

import forerun as fr

pytestmark = pytest.mark.usefixtures("fresh_chat")


def test_close_returns_what_is_unread_also_from_earlier_logs(local):
    run = user.start()
    run.send("say", "gate continue")
    at_gate()
    words = [str(number) for number in range(200)]
    for word in ("shut bye", *words):
        run.send("say", word)
    let_one_pass()
    assert run.result() == ("gate continue", "shut bye", f"left {words}")
    assert run.unread() == []


def test_after_close_a_sender_is_refused_or_gets_the_next_run(local):
    user.send("say", "gate")
    at_gate()
    run = fr.get_run("user")
    run.send("say", "close gate")
    late = calling(run.call, "say", "a")
    let_one_pass()
    assert late.result() == ("too late",)
    at_gate()
    for send in (run.send, run.call):
        with pytest.raises(fr.RunEnded, match="closed its hook 'say'"):
            send("say", "b")
    answered = calling(user.call, "say", "c")
    let_one_pass()
    assert answered.result() == ("c",)
    assert fr.get_run("user~1").result() == ("gate", "close gate", "left ['a']")


def test_close_skips_what_does_not_fit_and_a_new_hook_opens_the_name_again(local):
    @fr.workflow
    async def rounds():
        await fr.hook("go")
        first = fr.hook("number", int)
        left = await first.close(), await first.close()
        await fr.hook("go")
        return left, await fr.hook("number", int)

    run = rounds.start()
    for name, value in [("number", 1), ("number", "no"), ("go", None)]:
        run.send(name, value)
    local.skip(0.1)
    run.kill()
    run.retry()
    with pytest.raises(fr.RunEnded):
        run.send("number", 2)
    run.send("go", None)
    local.skip(0.1)
    run.send("number", 3)
    assert run.result() == (([1], []), 3)
