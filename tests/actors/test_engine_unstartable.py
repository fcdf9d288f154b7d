"""An engine whose run actors can't start."""

import engine_flows as flows
import pytest
from harness import PATIENCE

import forerun as fr


@pytest.fixture(scope="module", params=["/no/such/folder", "file:///no/such/archive.zip"])
def engine_settings(request):
    """Ray refuses the first at once, and fails on the second as it makes each actor."""
    return {"runtime_env": {"working_dir": request.param}, "pool_size": 3}


def test_its_runs_stall_with_the_reason(engine):
    for run in flows.identity.start_many([(1,), (2,), (3,)]):
        with pytest.raises(fr.RunStalled, match=r"(?s)its run actor could not start.*no/such"):
            run.result(PATIENCE)
