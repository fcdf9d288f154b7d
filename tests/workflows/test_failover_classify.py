import asyncio
import json
import pickle
from datetime import timedelta
from email.utils import formatdate

import pytest
from failover_kit import START
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun.errors import DefinitionError, FatalError, RetryableError
from forerun.storage.codec.exceptions import capture, rebuild
from forerun.workflows.failover.classify import asked_delay, attach, carried, classify
from forerun.workflows.failover.errors import AfterOutputError, ProviderError, UnavailableError
from forerun.workflows.failover.retry_after import parse_retry_after
from forerun.workflows.failover.trace import describe
from forerun.workflows.failover.verdicts import Classification


def caused(outer, inner):
    outer.__cause__ = inner
    return outer


def verdict(error, classifier=None):
    found = classify(error, START, classifier)
    return f"{found.kind} {found.disposition} {found.effect}"


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (ProviderError(status=500), "server retryable failure"),
        (ProviderError(status=529), "server retryable failure"),
        (ConnectionResetError(), "transport retryable failure"),
        (TimeoutError(), "timeout retryable failure"),
        (ProviderError(status=408), "request_timeout retryable success"),
        (ProviderError(status=429), "rate_limit retryable success"),
        (ProviderError(status=401), "auth failover failure"),
        (ProviderError(status=402), "quota failover failure"),
        (ProviderError(status=403), "auth failover failure"),
        (ProviderError(status=400, kind="quota"), "quota failover failure"),
        (ProviderError(status=404), "request terminal success"),
        (ProviderError(kind="misconfigured"), "misconfigured failover neutral"),
        (NotImplementedError(), "unsupported failover neutral"),
        (UnavailableError(), "unavailable failover neutral"),
        (asyncio.CancelledError(), "cancelled terminal neutral"),
        (KeyError(), "unclassified terminal neutral"),
        (RetryableError(), "retry_requested retryable success"),
        (caused(RetryableError(), TimeoutError()), "timeout retryable failure"),
        (ProviderError("says nothing"), "unclassified terminal neutral"),
        (caused(AfterOutputError(), TimeoutError()), "after_output terminal neutral"),
        (ProviderError(retryable=True, circuit_failure=True), "provider retryable failure"),
        (ProviderError(failover=True, kind="policy"), "policy failover neutral"),
        (ProviderError(status=500, retryable=False), "server failover failure"),
        (ProviderError(status=500, failover=False, circuit_failure=False), "server terminal neutral"),
        (ProviderError(retry_after=3), "rate_limit retryable success"),
        (caused(RuntimeError(), TimeoutError()), "timeout retryable failure"),
        (caused(ProviderError("says nothing"), TimeoutError()), "timeout retryable failure"),
        (caused(ProviderError(status=400), TimeoutError()), "request terminal success"),
        (ExceptionGroup("tasks", [KeyError(), TimeoutError()]), "timeout retryable failure"),
    ],
)
def test_classification(error, expected):
    assert verdict(error) == expected


def test_a_dead_actor_is_a_transport_failure():
    from ray.exceptions import ActorDiedError, ActorUnavailableError, RayTaskError

    assert verdict(ActorDiedError()) == "transport retryable failure"
    assert verdict(ActorUnavailableError("restarting", None)) == "transport retryable failure"
    assert verdict(RayTaskError("call", "trace", ProviderError(status=401))) == "auth failover failure"


def test_missing_cloud_credentials_pass_a_candidate_over():
    from botocore.exceptions import NoCredentialsError, NoRegionError, ParamValidationError
    from google.auth.exceptions import DefaultCredentialsError, RefreshError

    for error in (NoCredentialsError(), NoRegionError(), DefaultCredentialsError()):
        assert verdict(error) == "misconfigured failover neutral"
    assert verdict(RefreshError()) == "auth failover failure"
    assert verdict(ParamValidationError(report="no such field")) == "unclassified terminal neutral"


def test_context_counts_unless_suppressed_and_cycles_end():
    outer, inner = RuntimeError(), TimeoutError()
    outer.__context__ = inner
    assert classify(outer, START).kind == "timeout"
    assert classify(caused(outer, None), START).kind == "unclassified"
    assert classify(caused(outer, outer), START).kind == "unclassified"


def test_a_routes_classifier_comes_first_and_may_abstain():
    def own(error):
        return ProviderError(failover=True, kind="blocked") if isinstance(error, OSError) else None

    assert verdict(TimeoutError(), own) == "blocked failover neutral"
    assert verdict(ProviderError(status=500), own) == "server retryable failure"
    assert (
        verdict(AfterOutputError(), lambda _: Classification.of("server")) == "after_output terminal neutral"
    )
    with pytest.raises(DefinitionError, match="classify must return"):
        classify(KeyError(), START, lambda _: "retry")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("7", 7),
        (" 1.5 ", 1.5),
        (timedelta(minutes=2), 120),
        (formatdate(START + 90, usegmt=True), 90),
        (formatdate(START + 90), 90),
        ("86400", 3600),
        (formatdate(START + 86400, usegmt=True), 3600),
        *[(none, None) for none in (formatdate(START - 1, usegmt=True), "-5", "0", "", "soon", "nan", "inf")],
    ],
)
def test_retry_after(value, expected):
    assert classify(ProviderError(status=429, retry_after=value), START).retry_after == expected


@settings(derandomize=True, deadline=None, database=None)
@given(st.text() | st.floats() | st.integers())
def test_any_retry_after_is_bounded(value):
    wait = parse_retry_after(value, START, 3600)
    assert wait is None or 0 < wait <= 3600


class Unreadable(Exception):
    status_code = 429

    @property
    def headers(self):
        return self

    def items(self):
        raise RuntimeError("half built")


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (RetryableError(retry_after=timedelta(days=2)), 172_800),
        (caused(KeyError(), RetryableError(retry_after=7200)), 7200),
        (attach(UnavailableError("", 7200), Classification.of("unavailable", None, 3600)), 7200),
        (ProviderError(status=429, retry_after=7200), 3600),
        (ProviderError(retry_after=formatdate(START + 90)), 90),
        (caused(RetryableError(), ProviderError(status=503, retry_after=4)), 4),
        (caused(RetryableError(retry_after=1), ProviderError(status=503, retry_after=4)), 1),
        (attach(KeyError(), Classification.of("rate_limit", 429, 2.5)), 2.5),
        (RetryableError(retry_after=float("nan")), None),
        (TimeoutError(), None),
        (Unreadable(), None),
    ],
)
def test_the_delay_that_an_error_asks_for(error, expected):
    assert asked_delay(error, START) == expected


def test_a_classification_crosses_processes_beside_its_error():
    sent = Classification.of("rate_limit", 429, 2.5)
    error = attach(
        rebuild(capture(KeyError("k"))), Classification.from_data(json.loads(json.dumps(sent.to_data())))
    )
    assert classify(error, START) == carried(error) == sent


@pytest.mark.parametrize(
    "copy", [lambda error: pickle.loads(pickle.dumps(error)), lambda e: rebuild(capture(e))]
)
def test_our_errors_keep_their_fields(copy):
    assert classify(copy(ProviderError("slow", status=429, retry_after=2)), START).retry_after == 2
    error = copy(UnavailableError("none", 5, START))
    assert isinstance(error, RetryableError)
    assert (str(error), error.retry_after, error.until) == ("none", 5, START)
    assert isinstance(copy(AfterOutputError("late")), FatalError)


def test_descriptions_are_short_valid_and_free_of_url_secrets():
    text = describe(ValueError("for url 'http://me:secret@127.0.0.1/v1?key=secret' \ud800" + "x" * 9000))
    assert text.startswith("ValueError: for url 'http://***@127.0.0.1/v1?***' \\ud800")
    assert len(text) < 1100


def test_a_syntax_error_is_described_by_its_message():
    assert describe(SyntaxError("never closed", ("reply", 1, 1, "{a"))) == "SyntaxError: never closed"
