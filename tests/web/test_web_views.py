"""Counts, maps, conversations, queues and schedules on the page."""

import asyncio
import re

import page_flows as flows
from browsers import button, press, status
from playwright.sync_api import expect

import forerun as fr


@fr.workflow
async def chat() -> None:
    heard = []
    async for request in fr.hook("say", str, reply=str):
        heard.append(request.value)
        fr.set_state(heard)
        if request.value == "bye":
            await fr.suspend("May I go?", bool)
            return request.reply("so long")
        request.reply(request.value.upper())
    return None


@fr.workflow
async def item(n: int) -> None:
    await (flows.fails() if n == 0 else flows.asks() if n > 3 else asyncio.sleep(0))


@fr.workflow
async def maps(tolerate: int) -> None:
    await fr.map(item, range(10), concurrency=2, tolerate=tolerate)


def test_counts_and_filters(page, local):
    flows.forgets.options(id="r").run()
    flows.asks.start()
    counts, rows = page.locator(".totals a"), page.locator("tbody tr")
    expect(counts).to_have_text(["1 suspended", "1 completed", "1 failed"])
    counts.last.click()
    expect(rows).to_have_text([re.compile("^forgotten")])
    page.goto("/#/run?id=r")
    page.get_by_role("link", name="forgets").click()
    expect(counts).to_have_text(["1 completed"])
    page.get_by_role("link", name="workflow: forgets").click()
    expect(rows).to_have_count(3)
    page.goto("/#/runs?since=2999-01-01")
    expect(page.get_by_text("No run matches.")).to_be_visible()
    page.get_by_label("Started").select_option("Last hour")
    expect(rows).to_have_count(3)


def test_a_map_has_a_bar_and_names_the_item_that_failed_it(page, local):
    maps.options(id="r").start(1)
    local.skip(5)
    page.goto("/#/run?id=r")
    expect(page.locator(".map")).to_contain_text("3 of 10 done, 1 failed, 2 running")
    whole, done = (
        page.locator(each).bounding_box()["width"] for each in (".progress", ".progress .completed")
    )
    assert round(100 * done / whole) == 30
    maps.options(id="strict").start(0)
    page.goto("/#/run?id=strict")
    expect(page.locator(".cause")).to_have_text([re.compile(r"\(item\)"), re.compile(r"\(fails\)")])


def test_a_call_shows_its_reply_and_the_state(page, local):
    run = chat.options(id="r").start()
    page.goto("/#/run?id=r")
    page.get_by_label("Value").fill("hello")
    button(page, "Call").dblclick()
    expect(page.locator(".verdict")).to_have_text("ReplyHELLO")
    expect(page.locator("section", has_text="State")).to_contain_text('"hello"')
    page.get_by_label("Value").fill("bye")
    press(page, "Call")
    expect(page.locator(".verdict")).to_contain_text("Waiting for the reply")
    run.answer(run.next_suspension().id, True)
    expect(status(page)).to_have_text("completed")
    expect(page.locator(".notice")).to_contain_text("so long")
    assert run.state() == ["hello", "bye"]


def test_a_queue_is_paused_and_resumed(page, local):
    queue = fr.Queue("a/b", concurrency=2)
    flows.asks.options(queue=queue).start()
    page.get_by_role("link", name="Queues").click()
    button(page, "Pause").dblclick()
    expect(page.locator("tbody .badge")).to_have_text("paused")
    held = flows.asks.options(queue=queue).start()
    expect(page.locator("tbody td")).to_have_text(["a/b", "paused", "1", "1", "2 at a time", "Resume"])
    press(page, "Resume")
    assert held.next_suspension().request == "Why?"


def test_a_schedule_is_paused_and_triggered_once(page, local):
    schedule = flows.asks.cron("0 3 * * *", id="night/ly").start()
    page.get_by_role("link", name="Schedules").click()
    press(page, "Pause")
    expect(page.locator("tbody .badge")).to_have_text("paused")
    button(page, "Trigger").dblclick()
    button(page, "Start a run").dblclick()
    expect(page.locator("main header")).to_contain_text("asks")
    assert (schedule.describe().paused, len(fr.list_runs())) == (True, 1)
