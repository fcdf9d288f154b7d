import dataclasses
import json
import sys
import threading
from datetime import datetime

import boto3
import httpx
import httpx2
import msgspec
import openai
import pydantic
import pytest
import requests
from botocore.exceptions import ClientError
from botocore.stub import Stubber
from dateutil.tz import tzlocal, tzutc
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import forerun as fr
from forerun.errors import RetryableError, StepError, UnreadableValue, WaitTimeout
from forerun.storage.codec.exceptions import Failure, capture, printable, rebuild
from forerun.storage.codec.values import decode, encode


class Declined(Exception):
    __slots__ = ("amount",)
    built = 0

    def __new__(cls, *, code):
        cls.built += 1
        return super().__new__(cls)

    def __init__(self, *, code):
        super().__init__(f"declined: {code}")
        self.code, self.amount, self.lock = code, (1, 2), threading.Lock()


class NeedsLock(Exception):
    def __str__(self):
        return f"locked: {self.lock.locked()}"


class Unprintable(Exception):
    def __str__(self):
        raise SystemExit


class Mixed(ValueError, OSError):
    pass


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


class Person(pydantic.BaseModel):
    age: int = pydantic.Field(gt=0)
    name: str

    @pydantic.field_validator("name")
    @classmethod
    def refuse(cls, name):
        raise ValueError("no {names}")


def raised(action):
    with pytest.raises(BaseException) as caught:
        action()
    return caught.value


def replayed(error):
    data = msgspec.msgpack.encode(capture(error))
    assert len(data) <= 257 * 1024
    return rebuild(msgspec.msgpack.decode(data, type=Failure), importing=True)


@pytest.mark.parametrize(
    ("error", "attributes"),
    [
        (KeyError(("a", 1)), ["args"]),
        (ValueError("a\0\ud800"), ["args"]),
        (OSError(2, "gone", "a", None, "b"), ["args", "errno", "filename", "filename2"]),
        (OSError("plain"), ["errno"]),
        (raised(b"\xff".decode), ["object", "start", "end", "reason", "encoding"]),
        (raised(lambda: json.loads("{")), ["pos", "doc"]),
        (raised(lambda: compile("(", "f", "exec")), ["lineno", "msg"]),
        (raised(lambda: sys.nothing), ["name"]),
        (SystemExit(3), ["code"]),
        (RetryableError("later", 2), ["retry_after"]),
        (WaitTimeout("slow"), ["args"]),
        (Mixed("both"), ["args"]),
        (Frozen(3), ["code"]),
        (raised(lambda: Person(age=0, name="a")), ["title"]),
        (ValueError(threading.Lock()), []),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_exception_keeps_its_type_text_and_fields(error, attributes):
    back = replayed(error)
    assert (type(back), str(back)) == (type(error), str(error))
    assert [getattr(back, name) for name in attributes] == [getattr(error, name) for name in attributes]


def test_the_constructor_is_not_called_and_a_lock_is_dropped():
    error = Declined(code=51)
    error.add_note("twice")
    error.__cause__ = KeyError("card")
    built = Declined.built
    back = replayed(error)
    assert (type(back), back.code, back.amount, back.__notes__) == (Declined, 51, (1, 2), ["twice"])
    assert repr(back.__cause__) == "KeyError('card')"
    assert not hasattr(back, "lock")
    assert Declined.built == built


def test_text_that_needs_a_dropped_attribute_is_kept():
    error = NeedsLock()
    error.lock = threading.Lock()
    back = replayed(replayed(error))
    assert isinstance(back, NeedsLock)
    assert str(back) == "locked: False"


def test_capture_survives_anything():
    loop = ValueError("loop")
    loop.__cause__ = loop.me = loop
    assert str(replayed(loop).__cause__) == "ValueError: loop"
    assert capture(Unprintable()).message == "<unprintable Unprintable>"
    chain = KeyError()
    for _ in range(2000):
        inner, chain = chain, RuntimeError("wrapped")
        chain.__cause__ = chain.first = chain.second = chain.third = inner
    assert type(replayed(chain).__cause__) is RuntimeError


def test_a_group_keeps_every_type_however_large():
    small = ExceptionGroup("outer", [KeyError(1), ExceptionGroup("inner", [OSError(2, "gone")])])
    assert repr(replayed(small)) == repr(small)
    large = replayed(ExceptionGroup("many", [ValueError("x" * 999) for _ in range(5000)] + [KeyError(1)]))
    assert {type(member) for member in large.exceptions} == {ValueError, KeyError}


def test_a_large_validation_error_keeps_its_type():
    error = raised(lambda: pydantic.TypeAdapter(list[int]).validate_python(["x" * 5000] * 1000))
    back = replayed(error)
    assert type(back) is pydantic.ValidationError
    assert back.errors()[0] == error.errors()[0]


def test_http_errors_keep_the_response_without_credentials():
    def response(library):
        request = library.Request("GET", "https://a.example/b", headers={"authorization": "hunter2"})
        headers = {"retry-after": "3", "set-cookie": "hunter2"}
        return library.Response(429, headers=headers, json={"a": 1}, request=request)

    old_style = requests.Response()
    old_style.status_code, old_style._content = 429, b'{"a": 1}'
    old_style.headers["Retry-After"] = "3"
    for error in (
        raised(response(httpx).raise_for_status),
        raised(old_style.raise_for_status),
        openai.RateLimitError("slow down", response=response(httpx2), body={"code": "quota"}),
    ):
        back = replayed(error)
        assert (type(back), str(back)) == (type(error), str(error))
        assert (back.response.status_code, back.response.headers["retry-after"]) == (429, "3")
        assert back.response.json() == {"a": 1}
        assert b"hunter2" not in capture(error).data
    assert (back.status_code, back.code, back.request.method) == (429, "quota", "GET")


def test_a_local_class_is_a_step_error_from_the_start():
    class Local(Exception):
        pass

    assert repr(replayed(Local("oops"))) == "StepError('Local: oops')"


def test_a_local_class_comes_back_as_its_nearest_importable_base():
    class Mixin:
        pass

    class Local(Mixin, Declined):
        pass

    class Deeper(Local):
        pass

    error = replayed(Deeper(code=3))
    assert (type(error), str(error), error.code) == (Declined, "declined: 3", 3)


def test_a_workflow_catches_boto3_s_service_errors(local, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    s3 = boto3.Session("dummy", "dummy", region_name="us-east-1").client(
        "s3", endpoint_url="http://127.0.0.1:9"
    )
    when = {"Restored": datetime(2020, 1, 2, tzinfo=tzutc()), "Local": datetime(2020, 7, 2, tzinfo=tzlocal())}
    stubber = Stubber(s3)
    stubber.add_client_error("get_object", "NoSuchKey", "It is gone.", 404, service_error_meta=when)

    @fr.step(retry=fr.Retry(attempts=1))
    def download():
        with stubber:
            s3.get_object(Bucket="bucket", Key="key")

    @fr.workflow
    async def flow():
        try:
            await download()
        except ClientError as error:
            return type(error).__name__, error.operation_name, error.response

    name, operation, response = flow.run()  # The kit also replays it, and compares this result.
    assert (name, operation) == ("ClientError", "GetObject")
    assert response["Error"] == {"Code": "NoSuchKey", "Message": "It is gone.", **when}
    assert response["ResponseMetadata"]["HTTPStatusCode"] == 404


def test_a_missing_class_stops_a_run_but_not_a_client(monkeypatch):
    failure = capture(Declined(code=1))
    monkeypatch.delattr(sys.modules[__name__], "Declined")
    error = rebuild(failure)
    assert (type(error), str(error)) == (StepError, "Declined: declined: 1")
    with pytest.raises(UnreadableValue, match="Declined"):
        rebuild(failure, importing=True)


def test_an_exception_is_a_value_whose_bytes_ignore_its_traceback():
    data = encode([1, raised(lambda: {}["a"])])
    assert data == encode([1, KeyError("a")])
    assert repr(decode(data)) == "[1, KeyError('a')]"


@seed(1)
@settings(max_examples=60, deadline=None, database=None)
@given(st.text(st.characters(exclude_categories=()) | st.just("\0")), st.sampled_from([1, 3000, 100_000]))
def test_any_text_is_recorded_valid_and_bounded(text, times):
    error = ValueError(text * times)
    error.detail = text * times
    error.__cause__ = KeyError(text * times)
    failure = capture(error)
    assert b"\0" not in (failure.message + failure.traceback).encode()
    back = replayed(error)
    assert isinstance(back, ValueError)
    if times == 1:
        assert (back.args, back.detail, failure.message) == ((text,), text, printable(text))
