"""The client's refusals, and its set-up calls under the testing kit."""

import pytest

import forerun as fr


@fr.workflow
async def echo(value: int) -> int:
    return value


def test_a_program_s_own_set_up_leaves_the_testing_kit_in_place(local):
    assert fr.init("postgresql://nowhere/app") is local
    fr.shutdown()
    assert [echo.run(value) for value in range(101)] == [*range(101)]
    assert len(fr.list_runs(limit=None)) == 101


@pytest.mark.parametrize(
    "call",
    [
        lambda: fr.list_runs(workflow=5),
        lambda: fr.list_runs(attributes={"a": None}),
        lambda: echo.start_many(5),
        lambda: echo.options(dedicated="no"),
        lambda: echo.cron("* * * * *", tz=None),
    ],
)
def test_bad_input_is_refused(local, call):
    with pytest.raises(fr.InvalidInput):
        call()
