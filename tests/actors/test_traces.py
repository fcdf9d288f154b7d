"""Traces, as an OTLP receiver on loopback gets them."""

import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import harness
import pytest
import watched_flows as flows
from harness import PATIENCE, Program, until
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider

import forerun as fr
from forerun.workflows.holder.gate import OutOfBandObservation

SECRET = "key-that-must-not-leak"
ERROR = 2


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        request = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
        for resource in request.resource_spans:
            self.server.spans += [
                SimpleNamespace(
                    name=span.name,
                    trace=span.trace_id.hex(),
                    id=span.span_id.hex(),
                    parent=span.parent_span_id.hex(),
                    error=span.status.message if span.status.code == ERROR else None,
                    key=self.headers["x-key"],
                    values={each.key: each.value.ListFields()[0][1] for each in span.attributes},
                )
                for scope in resource.scope_spans
                for span in scope.spans
            ]
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def receiver():
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.spans = []
        server.variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "OTEL_EXPORTER_OTLP_HEADERS": f"x-key={SECRET}",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def engine_settings(shared_ray, receiver):
    """Ray is running already, so its workers inherit none of these, as on a cluster."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in receiver.variables.items():
            patch.setenv(name, value)
        yield {"pool_size": 1}


def trace_ending_with(receiver, name):
    last = until(lambda: [span for span in receiver.spans if span.name == name])[0]
    return [span for span in receiver.spans if span.trace == last.trace]


def edges(spans, root):
    names = {span.id: span.name for span in spans} | {root: "root"}
    assert len(names) == len(spans) + 1
    return Counter(
        f"{names[span.parent]} > {span.name}" for span in spans if not span.name.startswith("hold")
    )


def test_one_trace_leads_from_the_caller_to_everything(engine, receiver):
    import ray

    tracer = TracerProvider().get_tracer("test")
    with tracer.start_as_current_span("request") as caller:
        run = flows.everything.options(id="all").start()
    with tracer.start_as_current_span("another request"):
        flows.everything.options(id="all").start()
    run.result(PATIENCE)
    until(lambda: sum(span.name == "in candidate" for span in receiver.spans) == 2)  # from another process
    spans = trace_ending_with(receiver, "run everything")
    assert spans[0].trace == f"{caller.context.trace_id:032x}"
    assert edges(spans, f"{caller.context.span_id:016x}") == {
        "root > run everything": 1,
        "run everything > step inline": 2,
        "run everything > step threaded": 1,
        "run everything > step remote": 1,
        "run everything > step llm.complete": 1,
        "run everything > step streamed": 1,
        "run everything > run child": 2,
        "run child > step quick": 2,
        "step inline > in inline": 1,
        "step threaded > in threaded": 1,
        "step remote > in remote": 1,
        "step llm.complete > try llm.complete": 3,
        "step streamed > try llm.tokens": 1,
        "try llm.complete > in candidate": 1,
        "step streamed > in candidate": 1,
    }
    assert [span.name for span in spans if span.error] == ["step inline", *["try llm.complete"] * 2]
    assert "hunter2" not in repr(spans)
    holds = [span.values for span in spans if span.name == "hold everything"]
    assert [hold["forerun.outcome"] for hold in holds] == ["waiting", "waiting", "completed"]
    assert all(f"forerun.{name}" in hold for hold in holds for name in OutOfBandObservation._fields)
    assert holds[0]["forerun.inert_boundaries"] >= 1
    fr.testing.replay(flows.everything, run.history())

    assert {span.key for span in spans} == {SECRET}
    logs = Path(ray.nodes()[0]["RayletSocketName"]).parent.parent / "logs"
    files = [path for path in logs.rglob("*") if path.is_file()]
    assert files
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []


def test_a_run_without_a_caller_keeps_one_trace_through_a_crash(engine, receiver):
    run = flows.resumed.start()
    until(lambda: any(span.name == "hold resumed" for span in receiver.spans))
    harness.kill(*until(lambda: [each["pid"] for each in harness.run_actors(engine).values() if each["pid"]]))
    run.send("go", None)
    with pytest.raises(fr.RunFailed):
        run.result(PATIENCE)
    spans = trace_ending_with(receiver, "run resumed")
    assert edges(spans, "") == {
        "root > run resumed": 1,
        "run resumed > step quick": 1,
        "run resumed > run child": 1,
        "run child > step quick": 1,
    }
    holds = [span.values["forerun.outcome"] for span in spans if span.name == "hold resumed"]
    assert holds == ["waiting", "waiting", "failed"]
    assert [(span.name, span.error) for span in spans if span.error] == [("run resumed", "'lost'")]
    assert sum(span.name == "in workflow" for span in receiver.spans) == 1


def test_spans_are_sent_before_a_private_ray_ends(receiver, tmp_path):
    code = """
        import forerun as fr, watched_flows as flows

        if __name__ == "__main__":
            fr.init(dashboard=False)
            flows.child.options(id="last").run(True)
    """
    variables = {**receiver.variables, "OTEL_BSP_SCHEDULE_DELAY": "600000"}
    with Program(tmp_path, harness.script(tmp_path, code), **variables) as program:
        assert program.output() == ""
    spans = [span for span in receiver.spans if span.values.get("forerun.run.id") == "last"]
    assert edges(spans, "") == {
        "root > run child": 1,
        "run child > run child": 1,
        "run child > step quick": 2,
    }
