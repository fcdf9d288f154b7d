"""Says what an operation is, in words. A replay compares operations by these words."""

import hashlib

from forerun.storage import events as ev
from forerun.storage.requests import Answer, Request, Send, Start


def digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=8).digest()


def describe_step(name: str, arguments: bytes) -> str:
    return f"the step {name} with arguments {arguments.hex()}"


def describe(event: ev.Event) -> str:
    match event:
        case ev.StepEvent():
            return describe_step(event.name, event.digest)
        case ev.TimerSet():
            return f"a {event.kind}"
        case ev.HookOpened():
            return f"the hook {event.name!r} with token digest {digest(event.token.encode()).hex()}"
        case ev.HookClosed():
            return f"the disposal of the hook {event.name!r}"
        case ev.Suspended():
            return f"a suspension with fingerprint {event.fingerprint}"
        case ev.Requested():
            return _describe_request(event.request)
        case ev.AttributesSet():
            return f"the attributes {event.values}"
        case ev.Completed():
            return f"the result {digest(event.value).hex()}"
        case ev.Failed():
            return f"a failure with {event.failure.kind}"
        case ev.Continued():
            return f"continue_as_new with arguments {digest(event.args).hex()}"
    return type(event).__name__


def _describe_request(request: Request) -> str:
    match request:
        case Start():
            kind, name = "child" if request.wait else "start of", request.workflow.partition(":")[2]
            return f"the {kind} {name} with arguments {digest(request.args).hex()}"
        case Send():
            target = digest(request.token.encode()).hex() if request.token else f"{request.name!r}"
            return f"a message to {request.run_id} {target} with value {digest(request.value).hex()}"
        case Answer():
            return f"an answer to {request.suspension_id} with value {digest(request.value).hex()}"
    return f"{type(request).__name__} of the run {request.run_id!r}"
