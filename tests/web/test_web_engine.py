"""`forerun serve` beside a real engine."""

import ray
import web_kit as kit
from harness import until


def test_a_webhook_reaches_the_engine_of_a_cluster(engine, tmp_path):
    run = kit.talks.options(id="r").start()
    options = "--store", engine.access.address.url, "--address", ray.get_runtime_context().gcs_address
    with kit.command(tmp_path / "log", *options) as (process, api):
        until(lambda: kit.hook_token(engine, "r"))
        assert api.post(f"/hooks/{kit.hook_token(engine, 'r')}", json="three").status_code == 202
        assert '"value": "three"' in api.get("/api/runs/r/streams/default").text
        process.terminate()
        assert process.wait() == 0
    assert run.status() == "completed"
    assert "forerun.client.transport.ray_link" in (tmp_path / "log").read_text()
