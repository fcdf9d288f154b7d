"""The real gRPC client, and Google's wrapper of its errors, against a loopback server."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import requests
from failover_kit import START, on_a_loop
from google.api_core.exceptions import ResourceExhausted, from_grpc_error, from_http_response
from google.rpc.error_details_pb2 import RetryInfo
from provider_errors import REFUSALS
from providers import Provider, refusing_url

import forerun as fr
from forerun.storage.codec.exceptions import capture, rebuild
from forerun.workflows.failover.classify import asked_delay, classify
from forerun.workflows.failover.verdicts import Classification

DIRECT = [("grpc.enable_http_proxy", 0)]


@pytest.fixture(scope="module")
def address():
    """Each request says how the server is to refuse it."""

    def refuse(request, context):
        code, message, pushback = json.loads(request)
        if code == "stall":
            ended = threading.Event()
            if context.add_callback(ended.set):
                ended.wait()
            code = "DEADLINE_EXCEEDED"
        context.set_trailing_metadata([("grpc-retry-pushback-ms", pushback)] if pushback else [])
        context.abort(grpc.StatusCode[code], message)

    def refuse_later(request, context):
        yield b"Hello"
        refuse(request, context)

    methods = {
        "whole": grpc.unary_unary_rpc_method_handler(refuse),
        "stream": grpc.unary_stream_rpc_method_handler(refuse_later),
    }
    with ThreadPoolExecutor(4) as threads:
        server = grpc.server(threads, [grpc.method_handlers_generic_handler("Model", methods)])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        yield f"127.0.0.1:{port}"
        server.stop(None).wait()


async def sync_whole(address, request, timeout):
    with grpc.insecure_channel(address, DIRECT) as channel:
        channel.unary_unary("/Model/whole")(request, timeout=timeout)


async def sync_stream(address, request, timeout):
    with grpc.insecure_channel(address, DIRECT) as channel:
        list(channel.unary_stream("/Model/stream")(request, timeout=timeout))


async def async_whole(address, request, timeout):
    async with grpc.aio.insecure_channel(address, DIRECT) as channel:
        await channel.unary_unary("/Model/whole")(request, timeout=timeout)


async def async_stream(address, request, timeout):
    async with grpc.aio.insecure_channel(address, DIRECT) as channel:
        async for _ in channel.unary_stream("/Model/stream")(request, timeout=timeout):
            pass


every_form = pytest.mark.parametrize("form", [sync_whole, sync_stream, async_whole, async_stream])


async def error_of(form, address, code, message="no", pushback=None, timeout=30):
    with pytest.raises(grpc.RpcError) as raised:
        await form(address, json.dumps([code, message, pushback]).encode(), timeout)
    return raised.value


@every_form
@on_a_loop
async def test_every_status(form, address):
    codes = {
        "server": "UNKNOWN INTERNAL DATA_LOSS",
        "transport": "UNAVAILABLE",
        "timeout": "DEADLINE_EXCEEDED",
        "rate_limit": "RESOURCE_EXHAUSTED",
        "conflict": "ABORTED",
        "auth": "UNAUTHENTICATED PERMISSION_DENIED",
        "request": "INVALID_ARGUMENT NOT_FOUND ALREADY_EXISTS FAILED_PRECONDITION OUT_OF_RANGE",
        "unsupported": "UNIMPLEMENTED",
        "cancelled": "CANCELLED",
    }
    cases = {(code, "no"): kind for kind, names in codes.items() for code in names.split()}
    assert {code for code, _ in cases} == {code.name for code in grpc.StatusCode} - {"OK"}
    cases["NOT_FOUND", "Request for unknown model: 'm' is not found"] = "unknown_model"
    cases["INVALID_ARGUMENT", "API key not valid. Please pass a valid API key."] = "auth"
    cases["OK", "x" * (5 << 20)] = "too_long"  # the server's own limit refuses it
    for case, kind in cases.items():
        error = await error_of(form, address, *case)
        assert classify(error, START) == Classification.of(kind), case[0]
        assert classify(from_grpc_error(error), START).kind == kind, case[0]


@every_form
@on_a_loop
async def test_pushback(form, address):
    error = await error_of(form, address, "RESOURCE_EXHAUSTED", pushback="2500")
    assert classify(error, START) == Classification.of("rate_limit", None, 2.5)
    assert asked_delay(error, START) == 2.5
    found = classify(await error_of(form, address, "UNAVAILABLE", pushback="-1"), START)
    assert (found.disposition, found.effect, found.retry_after) == ("failover", "failure", None)


@every_form
@on_a_loop
async def test_refused_and_stalled(form, address):
    with refusing_url() as url:
        assert classify(await error_of(form, url.removeprefix("http://"), "OK"), START).kind == "transport"
    assert classify(await error_of(form, address, "stall", timeout=0.1), START).kind == "timeout"


def test_google_cloud_s_errors_over_http():
    cases = REFUSALS["genai"]
    with Provider(*[case.reply for case in cases]) as provider, requests.Session() as session:
        session.trust_env = False
        for case in cases:
            response = session.post(provider.url)
            if isinstance(case.reply.body, dict):  # only the OpenAI-compatible API sends a list
                found = classify(from_http_response(response), START)
                assert found == Classification.of(case.kind, case.reply.status, case.wait)


@on_a_loop
async def test_google_cloud_s_retry_info_over_grpc(address):
    call = await error_of(sync_whole, address, "RESOURCE_EXHAUSTED")
    details = [RetryInfo(retry_delay={"seconds": 7, "nanos": 500_000_000})]
    assert asked_delay(ResourceExhausted("no", details=details, response=call), START) == 7.5


class Model:
    def __init__(self, address, code):
        self.address, self.code = address, code

    async def complete(self, form):
        if self.code:
            await globals()[form](self.address, json.dumps([self.code, "no", None]).encode(), 30)
        return "served"


@every_form
def test_a_route_carries_errors_that_hold_a_live_call(form, address, local):
    codes = {"down": "UNAVAILABLE", "locked": "UNAUTHENTICATED", "up": None}
    llm = fr.route("llm", {name: fr.candidate(Model, address, code) for name, code in codes.items()})

    @fr.workflow
    async def ask() -> str:
        return await llm.complete(form.__name__)

    run = ask.start()
    assert run.result() == "served"
    assert [entry.get("kind") for entry in run.steps()[0].trace] == ["transport", "auth", None]


@every_form
@on_a_loop
async def test_a_stored_error_keeps_its_status(form, address):
    error = await error_of(form, address, "NOT_FOUND", "no such row")
    stored = rebuild(capture(error))
    assert isinstance(stored, grpc.RpcError) and str(stored) == str(error)
    assert (stored.code(), stored.details()) == (grpc.StatusCode.NOT_FOUND, "no such row")
    assert classify(stored, START).kind == "request"
