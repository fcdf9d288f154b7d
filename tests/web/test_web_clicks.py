"""A click does what it says, once, to the run on the screen."""

import asyncio
import re

import page_flows as flows
import web_kit as kit
from browsers import button, centre, press, refreshed, status
from playwright.sync_api import expect

import forerun as fr


def show(page, local, workflow, *args, id="r"):
    run = workflow.options(id=id).start(*args)
    local.skip()
    page.goto(f"/#/run?id={id}")
    expect(page.locator("h1")).to_have_text(id)
    return run


def slow_double_click(page, target, between):
    """The page has done all that the first click asked for by the time of the second."""
    page.mouse.move(*centre(target))
    for count in (1, 2):
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        between()


def test_a_double_click_retries_and_forks_once(page, local):
    run = show(page, local, flows.fails)

    def fails_again():
        expect(page.locator("dl").last).to_contain_text("Retries1")
        local.skip()
        expect(status(page)).to_have_text("failed")

    slow_double_click(page, button(page, "Retry"), fails_again)
    button(page, "Fork").dblclick()
    expect(page.locator("main header")).to_contain_text("fork of r")
    assert len(fr.list_runs()) == 2
    assert [type(each).__name__ for each in run.history()].count("Retried") == 1


def test_a_message_is_sent_once_however_it_is_repeated(page, local):
    run = show(page, local, kit.collects, 3)
    page.get_by_label("Value").fill("1")
    button(page, "Send").dblclick()
    expect(page.get_by_label("Value")).to_have_value("")
    page.get_by_label("Value").fill("2")
    page.evaluate(
        """() => {
            const real = fetch;
            window.fetch = async (path, options) => {
                const reply = await real(path, options);
                if (options.method !== "POST") return reply;
                window.fetch = real;
                throw new TypeError("the reply is lost");
            };
        }"""
    )
    press(page, "Send")
    expect(page.locator("form")).to_contain_text("may not be stored")
    page.reload()
    press(page, "Send")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Value")).to_have_value("")
    run.send("in/box", "last")
    assert run.result() == [1, 2, "last"]


def test_no_card_slides_under_the_pointer(page, local):
    runs = [flows.asks.start(f"Question {n}?", {"type": "object", "properties": {}}) for n in range(3)]
    local.skip()
    page.goto("/#/inbox")
    cards = page.locator("article")
    expect(cards).to_have_count(3)
    last = cards.last.bounding_box()
    slow_double_click(page, button(cards.first, "Answer"), lambda: expect(cards).to_have_count(2))
    page.mouse.move(*(spot := centre(button(cards.first, "Answer"))))
    runs[1].answer(runs[1].next_suspension().id, {"by": "a colleague"})
    expect(page.locator(".over").last).to_contain_text("a colleague")
    assert cards.last.bounding_box() == last
    page.mouse.click(*spot)
    page.mouse.move(0, 0)
    expect(page.locator(".over")).to_have_count(0)
    assert [run.status() for run in runs] == ["completed", "completed", "suspended"]


def test_retry_now_leaves_a_sleep_alone(page, local):
    run = show(page, local, flows.retries_and_sleeps)
    button(page, "Retry now").dblclick()
    expect(page.locator(".wait.timer")).to_contain_text(re.compile("due in (29|30) days"))
    assert (run.status(), run.steps()[0].status) == ("waiting", "completed")
    button(page, "Wake now").click()
    expect(status(page)).to_have_text("completed")


def test_trying_a_stalled_run_again_leaves_a_sleep_alone(page, local):
    async def suppress(suspension, enter):
        pass

    @fr.workflow
    async def stalls():
        with fr.suspension_middleware(suppress):
            await asyncio.gather(fr.suspend("Why?", str), asyncio.sleep(86400))

    run = show(page, local, stalls)
    press(page, "Try again")
    expect(page.locator(".timeline")).to_contain_text("wake requested")
    local.skip()
    assert not {"Woken", "TimerFired"} & {type(each).__name__ for each in run.history()}


def test_a_dialog_names_its_run_and_goes_with_its_view(page, local):
    runs = [show(page, local, flows.asks, id=id) for id in ("first", "second")]
    button(page, "Kill").dblclick()
    expect(page.locator("dialog")).to_contain_text("Kill the run second?")
    page.evaluate("history.back()")
    expect(page.locator("h1")).to_have_text("first")
    expect(page.locator("dialog")).to_have_count(0)
    assert [run.status() for run in runs] == ["suspended", "suspended"]


def test_many_tabs_with_streams_leave_room_for_a_kill(page, local):
    run = show(page, local, kit.talks, "hello")
    for _ in range(7):
        (tab := page.context.new_page()).goto("/#/run?id=r")
        expect(tab.get_by_label("Stream default")).to_contain_text("hello")
    press(tab, "Kill")
    press(tab, "Kill run")
    expect(status(tab)).to_have_text("cancelled")
    assert run.status() == "cancelled"


def test_a_form_is_locked_while_it_saves(page, local):
    run, held = show(page, local, flows.asks), []
    page.route("**/suspensions/*", lambda route: held.append(route))
    page.get_by_label("Value").fill("first")
    page.keyboard.press("Enter")
    expect(button(page, "Answer")).to_be_disabled()
    expect(page.get_by_label("Value")).to_be_disabled()
    page.keyboard.type("second\n")
    refreshed(page)
    (request,) = held
    request.continue_()
    assert run.result() == "first"


def test_a_refresh_keeps_tracebacks_focus_and_a_click(page, local):
    run = show(page, local, flows.speaks)
    card, row = page.locator(".wait.retry"), page.locator(".timeline details", has_text="stammers")
    row.locator("summary").click()
    for part in (card, row):
        part.get_by_text("Traceback", exact=True).click()
    run.wake_up()
    expect(card.locator("pre")).to_contain_text("jam 2")
    expect(card.locator("pre")).to_be_visible()
    expect(row.locator("pre").first).to_be_visible()
    expect(row.get_by_text("Traceback", exact=True).first).to_be_focused()

    page.goto("/#/runs")
    page.mouse.move(*centre(page.get_by_role("link", name="r", exact=True)))
    page.mouse.down()
    flows.asks.start()
    refreshed(page)
    page.mouse.up()
    expect(page.locator("h1")).to_have_text("r")


def test_an_open_row_stays_while_the_timeline_grows(page, local):
    @fr.workflow
    async def grows():
        async for count in fr.hook("more", int):
            await asyncio.gather(*map(kit.once_in_a_while, [0] * count))

    run = show(page, local, grows)
    run.send("more", 3)
    page.locator("summary.line", has_text="once_in_a_while").first.click()
    expect(page.locator(".try")).to_be_visible()
    run.send("more", 200)
    expect(page.locator(".tools")).to_contain_text("1\N{EN DASH}100 of 206")
    expect(page.locator(".try")).to_be_visible()
    press(page, "Latest")
    expect(page.locator(".tools")).to_contain_text("107\N{EN DASH}206 of 206")
