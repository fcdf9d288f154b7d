"""What a replay compares between the log and the code, and how it words a difference.

A decision is its kind and the terms that `_terms` lists. What it leaves out may differ on a replay:

- times, such as when a timer is due, which come from the holder's clock;
- trace contexts, and the messages and tracebacks of errors, which hold addresses and line numbers;
- where and how fast a child runs (its resources, depth, priority and its queue's limits);
- the module of a child's workflow and the prose in a hook's schema, which an upgrade may change;
- optional fields that a hook's type has gained.
"""

import json
from typing import Any

from forerun.storage.codec.blobs import fingerprint, revision_in
from forerun.storage.model import events as ev
from forerun.storage.model import requests as rq
from forerun.workflows.vm.digests import digest, overall_hash

Terms = dict[str, object]

# Format 1 didn't compare these terms, so its logs may differ in them and must still replay.
_SINCE_FORMAT_2 = frozenset({"id", "timeout", "queue", "attributes", "key", "claim", "schema", "reason"})
_SCHEMA_PROSE = frozenset({"title", "description", "examples", "default", "deprecated", "$comment"})
_SCHEMAS_BY_NAME = frozenset({"properties", "patternProperties", "$defs"})
_UNORDERED_KEYWORDS = frozenset({"anyOf", "oneOf", "enum", "required"})


def differences(logged: ev.Event, made: ev.Event, log_format: int) -> list[str]:
    """The terms in which the two differ. It is empty if the code has made the logged decision again."""
    if _kind(logged) != _kind(made):
        return ["kind"]
    old, new = _terms(logged), _terms(made)
    if old == new:
        return []
    differing = [name for name in old if not _agrees(name, old[name], new[name])]
    return [name for name in differing if log_format > 1 or name not in _SINCE_FORMAT_2]


def contrast(logged: ev.Event, made: ev.Event, log_format: int, arguments: str = "") -> str:
    """Both sides in words, followed by each term in which they differ. `arguments` words that term."""
    old, new = _terms(logged), _terms(made)
    details = [
        f"{name}: {arguments}"
        if name == "arguments" and arguments
        else f"{name}: {_show(name, old[name])} in the log, {_show(name, new[name])} in the code"
        for name in differences(logged, made, log_format)
        if name != "kind"
    ]
    sides = f"{describe(logged)}, but the code has {describe(made)}"
    return f"{sides}. They differ in their {'; '.join(details)}" if details else sides


def _kind(event: ev.Event) -> object:
    match event:
        case ev.StepEvent():
            return ev.StepEvent
        case ev.TimerSet():
            return event.kind
        case ev.Requested():
            return _kind_of_request(event.request)
    return type(event)


def _kind_of_request(request: rq.Request) -> str:
    if isinstance(request, rq.Start):
        return "child" if request.wait else "start of"
    return "call" if isinstance(request, rq.Send) and request.wait else type(request).__name__


def _terms(event: ev.Event) -> Terms:
    match event:
        case ev.StepEvent():
            return {"name": event.name, "arguments": overall_hash(event.digest).hex()}
        case ev.Requested():
            return _request_terms(event.request)
        case ev.HookOpened():
            return {"name": event.name, "token": event.token, "claim": event.claim, "schema": event.schema}
        case ev.HookClosed():
            return {"name": event.name}
        case ev.Suspended():
            return {"request": event.request, "answer schema": event.schema}
        case ev.SuspensionLeft() | ev.Rejected():
            return {"id": event.suspension_id}
        case ev.Judged():
            return {"verdict": "refused" if event.refusal else "accepted"}
        case ev.ChildCancelled():
            return {"id": event.child_id}
        case ev.AbortRaised():
            return {"reason": event.reason}
        case ev.AttributesSet():
            return {"values": event.values}
        case ev.Completed() | ev.CallAnswered():
            return {"value": event.value}
        case ev.Failed():
            return {"class": event.failure.kind}
        case ev.Continued():
            return {"arguments": fingerprint(event.args)}
    return {}


def _request_terms(request: rq.Request) -> Terms:
    match request:
        case rq.Start(options=options):
            return {
                "workflow": request.workflow.partition(":")[2],
                "arguments": request.args,
                "id": request.run_id,
                "timeout": options.timeout,
                "queue": options.queue and options.queue.name,
                "attributes": request.attributes,
            }
        case rq.Send():
            target = {"run": request.run_id, "hook": request.name, "token": request.token}
            started = request.start and request.start.workflow.partition(":")[2]
            return {**target, "value": request.value, "key": request.key, "workflow": started}
        case rq.CloseHook():
            return {"hook": request.name}
        case rq.Answer():
            return {"id": request.run_id, "suspension": request.suspension_id, "value": request.value}
        case rq.Wake():
            return {"run": request.run_id, "wait": request.only}
        case rq.SetAttributes():
            return {"run": request.run_id, "attributes": request.values}
    return {"run": request.run_id}


def _agrees(name: str, old: Any, new: Any) -> bool:
    if name == "value" and revision_in(old):
        return fingerprint(old) == fingerprint(new)
    if name != "schema" or not old or not new:
        return bool(old == new)
    return _only_adds_options(_without_prose(json.loads(old)), _without_prose(json.loads(new)))


def _only_adds_options(old: Any, new: Any) -> bool:
    """A new field that isn't optional shows in `required`, which must stay as it is."""
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_only_adds_options, old, new))
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return bool(old == new)
    for keyword in old.keys() | new.keys():
        if keyword in ("properties", "$defs"):
            before, now = old.get(keyword, {}), new.get(keyword, {})
            if not all(name in now and _only_adds_options(each, now[name]) for name, each in before.items()):
                return False
        elif keyword not in old or keyword not in new or not _only_adds_options(old[keyword], new[keyword]):
            return False
    return True


def _without_prose(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_without_prose(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    kept: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword in _SCHEMAS_BY_NAME and isinstance(value, dict):
            kept[keyword] = {name: _without_prose(each) for name, each in value.items()}
        elif keyword not in _SCHEMA_PROSE:
            value = value if keyword in ("const", "enum") else _without_prose(value)
            # Python's cache of generic types can swap a union's members from one process to the next.
            unordered = keyword in _UNORDERED_KEYWORDS and isinstance(value, list)
            kept[keyword] = sorted(value, key=json.dumps) if unordered else value
    return kept


# The rest only words error messages, and takes no part in comparisons.


def _show(name: str, term: Any) -> str:
    """Tokens and values may be secret or large, so they are shown as digests."""
    if name.endswith("schema"):
        return json.dumps(_without_prose(json.loads(term)))[:400] if term else "none"
    if name == "token":
        term = term.encode()
    return f"digest {digest(term).hex()}" if isinstance(term, bytes) else repr(term)[:400]


def describe(event: ev.Event) -> str:
    """A short phrase for an event, for the message of a `Divergence`."""
    match event:
        case ev.StepEvent():
            return f"the step {event.name}"
        case ev.TimerSet():
            return f"a {event.kind}"
        case ev.HookOpened():
            return f"the hook {event.name!r}"
        case ev.HookClosed():
            return f"the disposal of the hook {event.name!r}"
        case ev.Suspended():
            return f"a suspension with fingerprint {event.fingerprint}"
        case ev.Requested(request=rq.Start() as start):
            return f"the {_kind_of_request(start)} {start.workflow.partition(':')[2]}"
        case ev.Requested(request=rq.Send() as send):
            return "a call" if send.wait else "a message"
        case ev.Requested(request=rq.CloseHook() as close):
            return f"the closing of the hook {close.name!r}"
        case ev.CallAnswered():
            return "a reply"
        case ev.Requested(request=request):
            return f"{_kind_of_request(request)} for the run {request.run_id!r}"
        case ev.AttributesSet():
            return "a change of attributes"
        case ev.Completed():
            return "a result"
        case ev.Failed():
            return f"a failure with {event.failure.kind}"
        case ev.Continued():
            return "continue_as_new"
    return type(event).__name__
