"""The page in real browsers."""

import re
from contextlib import suppress

import cli_flows
import repair_flows
import typed_flows
import web_kit as kit
from browsers import press, status
from playwright.sync_api import expect

import forerun as fr
from forerun.storage.admin.routes import save_route


def test_signing_in_searching_and_paging(page):
    assert kit.TOKEN not in page.url
    expect(page.get_by_text("No engine is running.")).to_be_visible()
    page.evaluate("localStorage.clear()")
    page.get_by_label("Token").fill(kit.TOKEN)
    page.keyboard.press("Enter")
    for n in range(52):
        cli_flows.twice.options(id=f"run-{n}").run(n)
    rows = page.locator("tbody tr")
    expect(rows.first).to_contain_text("run-51")
    page.get_by_role("link", name="Older").press("Enter")
    expect(rows).to_have_count(2)
    page.keyboard.type("/run-4")
    expect(rows).to_have_count(11)
    page.get_by_role("link", name="run-42").press("Enter")
    expect(page.locator("section", has_text="Result")).to_contain_text("84")


def test_a_stuck_run_says_why_and_is_fixed_by_a_button(page, local):
    kit.counts.options(id="..").start(8)
    page.goto("/#/run?id=..")
    card = page.locator(".wait.retry")
    expect(card).to_contain_text("Try 2 of the step once_in_a_while")
    expect(card).to_contain_text("OSError: jammed")
    press(page, "Retry now")
    expect(status(page)).to_have_text("completed")
    retried = page.locator("summary", has_text="2 tries")
    expect(retried.locator(".took")).to_have_text(re.compile(r"^[\d.]+ m?s$"))
    first, second = (
        retried.locator(f"i.{each}:not(.between)").bounding_box() for each in ("failed", "completed")
    )
    assert second["x"] - first["x"] > retried.locator(".track").bounding_box()["width"] / 2
    retried.press("Enter")
    expect(page.locator(".try").first).to_contain_text('raise OSError("jammed")')


def test_a_typed_number_is_not_rounded(page):
    run = kit.is_paid.options(id="r").start()
    page.goto("/#/run?id=r")
    page.get_by_label("Value").fill("1.123456789012345678")
    press(page, "Send")
    expect(page.get_by_text("Your message is stored.")).to_be_visible()
    assert str(run.result()) == "1.123456789012345678"


def test_a_form_comes_from_the_schema_and_shows_refusals_by_path(page):
    run = kit.decides.start()
    page.goto("/#/inbox")
    press(page, "Answer")
    expect(page.get_by_label("Approved")).to_have_accessible_description("$.approved is required")
    page.get_by_label("Approved").select_option("No")
    page.get_by_label("speed").select_option("fast")
    page.get_by_label("City").fill("X")
    press(page, "Add item")
    page.keyboard.type("9007199254740993")
    page.get_by_label("Extra").fill("bare")
    press(page, "Answer")
    expect(page.get_by_label("Extra")).to_have_accessible_description(
        "$.extra this is not JSON. Text needs double quotes"
    )
    page.get_by_label("Extra").fill('"quoted"')
    press(page, "Answer")
    expect(page.get_by_label("City")).to_have_accessible_description(
        "$.to.city String should have at least 2 characters"
    )
    page.get_by_label("Include").check()
    expect(page.get_by_label("City")).to_have_count(2)
    page.get_by_label("Include").first.uncheck()
    page.get_by_label("City").fill("Oslo")
    kit.decides.start("A later one")
    expect(page.locator("article")).to_have_count(2)
    expect(page.get_by_label("City").first).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("article")).to_have_count(1)
    to = kit.Address(city="Oslo")
    assert run.result() == kit.Decision(
        approved=False, speed="fast", to=to, boxes=[2**53 + 1], extra="quoted"
    )

    press(page, "Edit as JSON")
    page.get_by_label("JSON", exact=True).fill('{"approved": 1}')
    press(page, "Answer")
    expect(page.locator("form [role=alert]")).to_contain_text("$.approved 1 is not of type 'boolean'")


def test_a_plain_schema_s_missing_fields_are_marked_beside_their_inputs(page):
    numbers = {name: {"type": "integer", "minimum": 1} for name in ("width", "height", "depth")}

    @fr.workflow
    async def measures():
        return await fr.suspend("Size?", {"type": "object", "properties": numbers, "required": list(numbers)})

    measures.start()
    page.goto("/#/inbox")
    page.get_by_label("Depth").fill("0")
    press(page, "Answer")
    for name in ("width", "height"):
        expect(page.get_by_label(name.title())).to_have_accessible_description(f"$.{name} is required")
    expect(page.get_by_text("less than the minimum")).to_have_count(1)
    expect(page.get_by_text("required property")).to_have_count(0)


def test_streams_and_hooks_are_live(page):
    kit.talks.options(id="r").start(kit.MARKUP)
    page.goto("/#/run?id=r")
    expect(page.get_by_label("Stream default")).to_have_text(kit.MARKUP + '{"x":1}')
    page.get_by_label("Value").fill("the end")
    press(page, "Send")
    expect(page.get_by_label("Stream default")).to_contain_text("the end")
    expect(status(page)).to_have_text("completed")


def test_a_retry_names_a_compensation_before_it_is_forced(page, local, tmp_path):
    (broken := tmp_path / "broken-ship").touch()
    run = repair_flows.saga.options(id="order").start(tmp_path)
    local.skip()
    broken.unlink()
    run.fork(id="copy", force=True)
    page.get_by_role("link", name="order").click()
    expect(page.locator("section", has_text="Forks")).to_contain_text("copy")
    press(page, "Retry")
    expect(page.locator("dialog")).to_contain_text("refund (step 3)")
    press(page, "Force the retry")
    expect(page.locator(".timeline")).to_contain_text("retried")
    assert run.result() == "shipped"
    expect(status(page)).to_have_text("completed")


def test_users_text_stays_text(page, local):
    with suppress(fr.RunFailed):
        cli_flows.broken.options(id=kit.MARKUP, attributes={kit.MARKUP: kit.MARKUP}).run(kit.MARKUP)
    page.get_by_role("link", name=kit.MARKUP).click()
    expect(page.locator("h1")).to_have_text(kit.MARKUP)
    expect(page.locator(".failure pre")).to_contain_text(f"OSError: {kit.MARKUP}")
    assert page.locator("main img, main script").count() == 0
    press(page, "Fork")
    expect(page.locator(".timeline")).to_contain_text(f"forked from {kit.MARKUP}")
    press(page, "Kill")
    press(page, "Kill run")
    expect(status(page)).to_have_text("cancelled")

    health = {"streak": 5, "kind_failures": {"timeout": 5}, "open_until": 1e11, "cooldown_until": None}
    local.access.call(save_route, "llm", {"states": {kit.MARKUP: health}, "probes": {}})
    page.get_by_role("link", name="Routes").click()
    expect(page.locator("tbody tr")).to_contain_text(f"{kit.MARKUP}circuit open5 timeout")


def test_a_timeline_of_ten_thousand_steps(page):
    kit.counts.options(id="long").run(10_000)
    page.goto("/#/run?id=long")
    expect(page.locator(".tools")).to_contain_text("9,901\N{EN DASH}10,000 of 10,000")
    press(page, "First")
    expect(page.locator(".tools")).to_contain_text("1\N{EN DASH}100 of 10,000")
    expect(page.locator("summary.line")).to_have_count(100)
    page.get_by_label("Only failures").check()
    expect(page.locator("summary.line")).to_have_count(1)
    expect(page.locator("summary.line")).to_contain_text("2 tries")


def test_a_validator_s_refusal_a_pending_verdict_and_unread_messages(page, monkeypatch):
    run = typed_flows.receives.start("answer", "even")
    run.next_suspension()
    run.send("stray", "nobody reads this")
    page.goto(f"/#/run?id={run.id}")
    page.locator("form input").fill("3")
    press(page, "Answer")
    expect(page.locator("form")).to_contain_text("it must be even")
    monkeypatch.setattr("forerun.client.sending.verdicts.wait_in", lambda outcome: None)
    page.locator("form input").fill("4")
    press(page, "Answer")
    expect(page.get_by_text("Its verdict is pending")).to_be_visible()
    expect(page.locator("section", has_text="Unread messages (1)")).to_contain_text("nobody reads this")


def test_deleting_an_ended_run(page):
    cli_flows.twice.options(id="done").run(2)
    page.goto("/#/run?id=done")
    press(page, "Delete")
    press(page, "Delete run")
    expect(page).to_have_url(re.compile("#/runs$"))
    assert fr.list_runs() == []
