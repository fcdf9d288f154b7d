"""Conversations on Ray: crashes, another program, and the command line."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import harness
import talk_flows
from talk_flows import Answer, chat

import forerun as fr


def test_a_call_outlasts_the_death_of_its_run_s_actor_and_of_the_log(engine, tmp_path):
    user, slow = chat.options(id="crashing"), f"wait:{tmp_path}"
    assert user.call("say", "hi") == Answer("HI", 1)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(user.call, "say", slow)
        harness.until(lambda: harness.marks(tmp_path / "marks"))
        run = fr.get_run("crashing")
        harness.kill(harness.holder_pid(run), harness.log_pid(engine))
        assert run.state() == ["hi"]
        (tmp_path / "gate").touch()
        assert reply.result() == Answer(slow.upper(), 2)
    assert run.state() == ["hi", slow]


def test_racing_senders_have_each_message_read_once_and_in_order(engine):
    user = chat.options(id="racing")

    async def sender(name):
        for number in range(20):
            await user.send.aio("say", f"{'bye' if number % 3 else 'hi'} {name} {number}")

    async def race():
        await asyncio.gather(*map(sender, "abc"))
        await user.call.aio("say", "bye all 0")

    asyncio.run(race())
    runs = [*reversed(fr.list_runs(parent="racing")), fr.get_run("racing")]
    read = [text.split()[1:] for run in runs for text in run.result()]
    for name in "abc":
        assert [int(number) for who, number in read if who == name] == list(range(20))


def test_the_command_line_talks_through_the_store(engine, tmp_path):
    def forerun(*words):
        store = ("--store", engine.access.address.url, "--json")
        with harness.Program(tmp_path, "-m", "forerun", *words, *store) as program:
            return json.loads(program.output())

    chat.options(id="typed").call("say", "bye")
    assert forerun("send", "typed", "say", '"hi"', "--start", f"{talk_flows.__file__}:chat") == {"sent": True}
    assert forerun("call", "typed", "say", '"there"') == {"reply": {"text": "THERE", "turn": 2}}
    assert forerun("state", "typed") == {"state": ["hi", "there"]}


def test_the_command_run_gives_the_result_of_its_own_run(engine, tmp_path):
    words = ("run", f"{talk_flows.__file__}:chat", "--id", "own", "--store", engine.access.address.url)
    with harness.Program(tmp_path, "-m", "forerun", *words, "--json") as program:
        program.until(lambda: "Waits for" in program.err)
        user = chat.options(id="own")
        user.send("say", slow := f"wait:{tmp_path}")
        user.send("say", "bye")
        user.send("say", "next")
        (tmp_path / "gate").touch()
        assert program.wait() == 0
        printed = json.loads(program.out)
    assert (printed["id"], printed["result"]) == ("own~1", [slow, "bye"])
