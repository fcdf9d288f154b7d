"""The page says what happened, and the workflow gets what was typed."""

import datetime
import re
from contextlib import suppress

import page_flows as flows
import pytest
import web_kit as kit
from browsers import button, press, refreshed, status
from playwright.sync_api import expect

import forerun as fr


def inbox(page, local, workflow, *args):
    run = workflow.options(id="r").start(*args)
    local.skip()
    page.goto("/#/inbox")
    return run


def field(page, name):
    return page.get_by_label(re.compile(f"^{name}( optional)?$"))


def test_faults_stand_beside_their_fields_and_values_arrive_as_typed(page, local):
    run = inbox(page, local, flows.refunds)
    field(page, "Amount").fill("10.555")
    field(page, "Rate").fill("1e999")
    field(page, "Until").press("1")
    press(page, "Answer")
    expect(field(page, "Rate")).to_have_accessible_description(re.compile("too large"))
    expect(field(page, "Until")).to_have_accessible_description(re.compile("not a whole date"))
    field(page, "Rate").fill(".50")
    field(page, "Until").fill("2031-01-01")
    page.get_by_label("Include").check()
    field(page, "City").fill("X")
    press(page, "Answer")
    for name, rule in {"On": "is required", "Amount": "2 decimal places", "City": "2 characters"}.items():
        expect(field(page, name)).to_have_accessible_description(re.compile(rule))
    expect(field(page, "Amount")).to_have_value("10.555")
    expect(field(page, "Amount")).to_have_attribute("inputmode", "decimal")

    press(page, "Edit as JSON")
    box = page.get_by_label("JSON", exact=True)
    box.fill('{"on": ')
    press(page, "Back to the form")
    expect(page.locator("form")).to_contain_text("This is not JSON")
    box.fill('{"on": "2030-02-03", "amount": 19.90, "rate": 0.50, "to": {"city": "Oslo"}}')
    press(page, "Back to the form")
    expect(field(page, "Amount")).to_have_value("19.90")
    press(page, "Answer")
    got = run.result()
    assert (str(got.amount), got.on, got.rate, got.to.city) == (
        "19.90",
        datetime.date(2030, 2, 3),
        0.5,
        "Oslo",
    )


def test_json_that_the_form_cannot_hold_survives_it(page, local):
    kinds = {"a": "string", "b": "integer", "c": "boolean", "constructor": "string", "e": "string"}
    schema = {"properties": {name: {"type": [kind, "null"]} for name, kind in kinds.items()}}
    run = inbox(page, local, flows.asks, "Anything?", schema)
    value = '{"a": "two\\nlines", "b": 9007199254740993, "c": null, "e": "", "more": [1, {"x": null}]}'
    press(page, "Edit as JSON")
    page.get_by_label("JSON", exact=True).fill(value)
    press(page, "Back to the form")
    press(page, "Answer")
    assert run.result() == {"a": "two\nlines", "b": 2**53 + 1, "c": None, "e": "", "more": [1, {"x": None}]}


def test_odd_references_and_titled_choices(page, local):
    choices = [{"const": "s", "title": "Small"}, {"const": "l", "title": "Large"}, {"type": "null"}]
    schema = {
        "$defs": {"100%": {"oneOf": choices}, "named": {"$anchor": "named", "type": "integer"}},
        "properties": {"size": {"$ref": "#/$defs/100%"}, "count": {"$ref": "#named"}, "any": True},
    }
    run = inbox(page, local, flows.asks, "Which?", schema)
    page.get_by_label("Size").select_option(label="Large")
    page.get_by_label("Count").fill("2")
    press(page, "Answer")
    assert run.result() == {"size": "l", "count": 2}


def test_the_loser_is_told_what_won_until_they_dismiss_it(page, local):
    run = inbox(page, local, flows.asks)
    page.get_by_label("Value").fill("mine")
    run.answer(run.next_suspension().id, "theirs")
    page.keyboard.press("Enter")
    expect(page.get_by_text("No run is waiting")).to_be_visible()
    refreshed(page)
    expect(page.locator(".notice")).to_contain_text(
        re.compile('answered first, with:theirs.*not taken:"mine"')
    )
    press(page, "Dismiss")
    expect(page.locator(".notice")).to_have_count(0)


def test_a_refusal_that_comes_after_a_pending_verdict_is_shown(page, local, monkeypatch):
    run = inbox(page, local, flows.orders)
    monkeypatch.setattr("forerun.client.sending.verdicts.wait_in", lambda outcome: None)
    page.get_by_label("Boxes").fill("3")
    page.get_by_label("Price").fill("19.90")
    page.get_by_label("Size").fill("19.90")
    press(page, "Answer")
    expect(page.get_by_label("Boxes")).to_have_accessible_description(re.compile("it must be even"))
    page.get_by_label("Boxes").fill("4")
    press(page, "Answer")
    expect(page.locator(".notice")).to_contain_text("Your answer was accepted.")
    assert repr(run.result()) == "Order(boxes=4, price=Decimal('19.90'), size=19.9)"


def test_a_draft_survives_back_a_new_token_and_a_reopened_hook(page, local):
    run = flows.listens.options(id="r").start(2)
    page.goto("/#/run?id=r")
    draft = page.get_by_label("Value")
    draft.fill("half")
    page.get_by_role("link", name="Inbox").click()
    page.evaluate("history.back()")
    expect(draft).to_have_value("half")

    page.evaluate("localStorage.setItem('forerun-token', 'outdated')")
    expect(page.get_by_role("alert")).to_contain_text("That token is wrong")
    expect(page.get_by_text("No engine is running.")).to_be_hidden()
    page.get_by_label("Token").fill(kit.TOKEN)
    page.keyboard.press("Enter")
    draft.press("End")

    run.send("say", "a colleague's")
    expect(page.locator(".wait.hook")).to_contain_text("is closed")
    page.keyboard.type(" a")
    run.wake_up()
    expect(page.locator(".wait.hook")).to_contain_text("A message for the hook")
    page.keyboard.type(" thought")
    page.keyboard.press("Enter")
    expect(draft).to_have_count(1)
    expect(page.get_by_text("Your message is stored.")).to_be_visible()
    assert run.result() == ["a colleague's", "half a thought"]


def test_banners_last_as_long_as_their_cause(page, local):
    page.goto("/#/run?id=r")
    expect(page.locator("#trouble")).to_contain_text("no run 'r'")
    flows.asks.options(id="r").start()
    expect(page.locator("#trouble")).to_be_hidden()
    page.route("**/api/**", lambda route: route.abort())
    expect(page.locator("#trouble")).to_contain_text("can't be reached")
    expect(page.locator("#engine")).to_have_text("not connected")
    page.unroute("**/api/**")
    expect(page.locator("#trouble")).to_be_hidden()
    expect(page.locator("#engine")).to_have_text("no engine")


def test_an_emptied_second_page_of_the_inbox_says_what_still_waits(page, local):
    runs = [flows.asks.start() for _ in range(21)]
    local.skip()
    page.goto("/#/inbox")
    page.get_by_role("link", name="Newer").press("Enter")
    expect(page.locator("article")).to_have_count(1)
    runs[-1].kill()
    expect(page.locator("main")).to_contain_text("20 waiting for an answerThey are all on earlier pages.")


def test_only_the_text_of_failed_tries_is_struck_out(page, local):
    run = flows.speaks.options(id="r").start()
    page.goto("/#/run?id=r")
    for struck in (["try 1"], ["try 1", "try 2"]):
        expect(page.locator(".abandoned")).to_have_text(struck)
        run.wake_up()
    expect(status(page)).to_have_text("completed")
    page.reload()
    expect(page.get_by_label("Stream default")).to_have_text("onetwotry 1try 2")
    expect(page.locator(".abandoned")).to_have_text(["try 1", "try 2"])


def test_a_large_step_result_opens_and_stays_open(page, local):
    flows.is_wordy.options(id="r").run()
    page.goto("/#/run?id=r")
    expect(page.locator("main h2").locator("visible=true").first).to_have_text("Result")
    page.locator("summary.line").click()
    button(page.locator(".timeline"), "Load this large value").click()
    button(page, "Show the rest").click()
    page.get_by_label("Find a step").fill("recite")
    refreshed(page)
    expect(page.locator(".timeline pre")).to_contain_text("word end")


def test_children_are_named_and_failures_are_found(page, local):
    flows.forgets.options(id="r").run()
    page.goto("/#/run?id=r")
    page.get_by_label("Only failures").check()
    expect(page.locator("summary.line")).to_have_text([re.compile("fails forgottenfailed")])
    with suppress(fr.RunFailed):
        flows.fails.options(id="top=1").run(2)
    page.goto("/#/runs?q=top=")
    page.get_by_role("link", name="top=1").click()
    expect(page.locator(".cause a")).to_have_text(["level-1", "level-0"])
    page.locator(".cause a").last.click()
    expect(page.locator(".failure").first).to_contain_text("OSError: the root of it")


@pytest.mark.parametrize("width", [390, 768])
def test_a_narrow_screen_shows_every_column(page, local, width):
    with suppress(fr.RunFailed):
        flows.fails.options(id="order-" + "0123456789" * 2).run(1)
    page.set_viewport_size({"width": width, "height": 800})
    expect(page.locator("tbody tr")).to_have_count(3)
    for cell in page.locator("tbody tr").last.locator("td").all():
        box = cell.bounding_box()
        assert box["x"] + box["width"] <= width
        assert box["height"] < 50
    page.locator("tbody a").last.click()
    expect(page.locator(".cause")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= width
