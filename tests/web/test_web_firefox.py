"""The page in real Firefox, on PostgreSQL. Playwright can't drive a stock Firefox, so these use Selenium."""

import page_flows as flows
import pytest
import web_kit as kit
from browsers import program
from selenium import webdriver
from selenium.common import StaleElementReferenceException
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.wait import WebDriverWait

import forerun as fr

pytestmark = pytest.mark.parametrize("store_url", ["postgres"], indirect=True)
# Everything but loopback goes to a proxy on a closed port, so the browser's own services reach nothing.
OFFLINE = {"network.proxy.type": 1, "network.proxy.socks": "127.0.0.1", "network.proxy.socks_port": 1}
OFFLINE |= {"network.proxy.failover_direct": False, "network.dns.disabled": True}


class Tab:
    def __init__(self, driver, url):
        self.driver, self.url = driver, url
        self.until = WebDriverWait(driver, 30, 0.05, [StaleElementReferenceException]).until

    def open(self, fragment):
        self.driver.get(f"{self.url}/#{fragment}")

    def find(self, path):
        return self.until(lambda driver: driver.find_element("xpath", path))

    def button(self, name):
        return self.find(f"//button[. = '{name}']")

    def field(self, name):
        return self.find(f"//label[span/text()[1] = '{name}']/*[2]")

    def double_click(self, name):
        ActionChains(self.driver, duration=0).double_click(self.button(name)).perform()

    def shows(self, text, where="main"):
        def has_it(driver):
            return any(text in each.text for each in driver.find_elements("css selector", where))

        self.until(has_it, f"{where} doesn't show {text!r}")


@pytest.fixture(scope="module")
def firefox(postgres_installed):
    options = webdriver.FirefoxOptions()
    options.binary_location = program("firefox-esr", "firefox")
    options.add_argument("-headless")
    options.preferences.update(OFFLINE)
    with webdriver.Firefox(options, webdriver.FirefoxService(program("geckodriver"))) as driver:
        driver.set_window_size(1280, 1000)
        yield driver


@pytest.fixture
def local(local_on_each_database):
    return local_on_each_database


@pytest.fixture
def tab(firefox, url, patient):
    tab = Tab(firefox, url)
    tab.open(f"token={kit.TOKEN}")
    tab.shows("No run matches.")
    firefox.execute_script(
        "sessionStorage.clear(); window.faults = [];"
        "for (const type of ['error', 'unhandledrejection', 'securitypolicyviolation'])"
        "  addEventListener(type, (event) => faults.push(`${type} ${event.message ?? event.reason}`));"
    )
    yield tab
    assert firefox.execute_script("return faults") == []
    firefox.get("about:blank")


def test_a_form_keeps_its_draft_marks_its_faults_and_sends_what_was_typed(tab):
    run = flows.refunds.start()
    tab.open("/inbox")
    tab.field("Amount").send_keys("10.555")
    tab.open("/runs")
    tab.shows("1 suspended")
    tab.driver.back()
    tab.field("Amount").send_keys(Keys.ENTER)
    tab.shows("is required", "label + .fault")
    tab.shows("2 decimal places", "label + .fault")
    tab.button("Edit as JSON").click()
    (box := tab.find("//textarea")).clear()
    box.send_keys('{"on": "2030-02-03", "amount": 19.90}')
    tab.button("Back to the form").click()
    assert tab.field("On").get_property("value") == "2030-02-03"
    tab.double_click("Answer")
    tab.shows("You have answered this.")
    assert str(run.result().amount) == "19.90"


def test_the_loser_is_told_and_the_next_card_is_left_alone(tab, local):
    first, second = (flows.asks.start() for _ in range(2))
    local.skip()
    tab.open("/inbox")
    tab.field("Value").send_keys("mine")
    ActionChains(tab.driver, duration=0).move_to_element(tab.button("Answer")).perform()
    first.answer(first.next_suspension().id, "theirs")
    tab.shows("answered first, with:\ntheirs", ".notice")
    ActionChains(tab.driver, duration=0).click().perform()
    tab.shows('"mine"', ".notice")
    assert second.status() == "suspended"


def test_double_clicks_send_and_fork_once(tab, local):
    run = kit.collects.options(id="r").start(3)
    tab.open("/run?id=r")
    tab.field("Value").send_keys("1")
    tab.double_click("Send")
    tab.shows("Your message is stored.", "#toast")
    tab.double_click("Kill")
    tab.shows("Kill the run r?", "dialog")
    tab.button("Kill run").click()
    tab.double_click("Fork")
    tab.shows("fork of r")
    assert [type(each).__name__ for each in run.history()].count("Message") == 1
    assert len(fr.list_runs()) == 2


def test_streams_retries_and_a_dialog_that_is_left(tab):
    run = flows.speaks.options(id="r").start()
    tab.find("//a[. = 'r']").click()
    tab.shows("try 1", ".abandoned")
    tab.find("//summary[. = 'Traceback']").click()
    tab.double_click("Retry now")
    tab.shows("OSError: jam 2", ".wait.retry pre")
    tab.shows("onetwotry 1try 2", ".stream")
    tab.button("Kill").click()
    tab.driver.back()
    tab.until(lambda driver: not driver.find_elements("css selector", "dialog"))
    assert (run.status(), run.steps()[-1].attempts) == ("waiting", 2)
