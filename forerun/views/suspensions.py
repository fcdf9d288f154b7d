"""What has become of a suspension, for someone who answered it or was about to."""

import json

from forerun.errors import Faults, NotFound
from forerun.storage.admin import queries
from forerun.storage.log.store import Store
from forerun.storage.model import events as ev
from forerun.storage.model.rows import RunRow, SuspensionRow
from forerun.views.shapes import Fault, RefusedAnswer, SuspensionState


def faults_view(faults: Faults) -> list[Fault]:
    return [{"path": path, "message": message} for path, message in faults]


def state(store: Store, run_id: str, id: str) -> SuspensionState:
    run = queries.get_run(store, run_id)
    if not (rows := store.rows(SuspensionRow, "id = ?", SuspensionRow.key(run_id, id))):
        raise NotFound(f"the run {run_id!r} has no suspension {id!r}")
    row = rows[0]
    if row.answer is not None:
        return {"status": "answered", "answer": json.loads(row.answer), "refusal": None}
    if run.outcome or row.status == "left":
        return {"status": "left", "answer": None, "refusal": None}
    if row.unjudged:
        return {"status": "pending", "answer": json.loads(row.unjudged[min(row.unjudged)]), "refusal": None}
    return {
        "status": "open",
        "answer": None,
        "refusal": _last_refusal(store, run, id) if run.judged else None,
    }


def _last_refusal(store: Store, run: RunRow, id: str) -> RefusedAnswer | None:
    answers: dict[str, bytes] = {}
    last: RefusedAnswer | None = None
    for event in queries.events_between(store, run.id, run.base, run.length):
        if isinstance(event, ev.Answered) and event.suspension_id == id:
            answers[str(event.receipt)] = event.value
        elif isinstance(event, ev.Judged) and event.refusal and (answer := answers.get(event.position)):
            last = {
                "answer": json.loads(answer),
                "faults": faults_view(event.faults),
                "message": event.refusal,
            }
    return last
