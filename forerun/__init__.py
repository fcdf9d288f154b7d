"""Durable workflows for Python on Ray."""

from forerun import testing
from forerun.client.finding import count_runs, list_runs
from forerun.client.queues import Queue
from forerun.client.retention import Pruned, prune
from forerun.client.runs import Run, get_run, log_actor, send
from forerun.client.schedules import Schedule, get_schedule, list_schedules
from forerun.client.setup import Client, init, shutdown
from forerun.client.streams import Chunk, Retraction
from forerun.client.workflow import Workflow, workflow
from forerun.errors import (
    AnswerRefused,
    DefinitionError,
    Divergence,
    EngineError,
    FatalError,
    ForerunError,
    HookConflict,
    HookDisposed,
    InvalidArguments,
    InvalidInput,
    InvalidSuspension,
    LimitExceeded,
    NotFound,
    RepairRefused,
    RetryableError,
    RunCancelled,
    RunConflict,
    RunEnded,
    RunFailed,
    RunStalled,
    StepCrashed,
    StepError,
    StepTimeout,
    StoreError,
    StoreUnavailable,
    UnreadableValue,
    UnstorableValue,
    WaitTimeout,
)
from forerun.routes.candidates import Candidate, candidate
from forerun.routes.handle import RouterHandle, router
from forerun.routes.route import route
from forerun.storage.codec.registry import register_type
from forerun.storage.codec.tags import Record
from forerun.storage.model.info import RunInfo
from forerun.views.steps import StepRecord
from forerun.workflows.define.retry import Retry
from forerun.workflows.define.steps import Step, StepInfo, emit, step, step_info
from forerun.workflows.failover.errors import AfterOutputError, ProviderError, UnavailableError
from forerun.workflows.failover.health import HealthPolicy, HealthState
from forerun.workflows.failover.verdicts import Classification, Observation
from forerun.workflows.holder.gate import OutOfBandObservation
from forerun.workflows.vm.abort import Abort
from forerun.workflows.vm.checkpoint import checkpoint
from forerun.workflows.vm.context import (
    continue_as_new,
    now,
    random,
    run_id,
    scheduled_time,
    set_attributes,
    sleep,
    uuid,
)
from forerun.workflows.vm.core import in_workflow, is_replaying
from forerun.workflows.vm.hooks import Hook, hook
from forerun.workflows.vm.maps import map
from forerun.workflows.vm.patches import patched
from forerun.workflows.vm.replies import Request
from forerun.workflows.vm.state import set_state
from forerun.workflows.vm.suspension import Suspension, suspend, suspension_fingerprint, suspension_middleware

__all__ = [
    "Abort",
    "AfterOutputError",
    "AnswerRefused",
    "Candidate",
    "Chunk",
    "Classification",
    "Client",
    "DefinitionError",
    "Divergence",
    "EngineError",
    "FatalError",
    "ForerunError",
    "HealthPolicy",
    "HealthState",
    "Hook",
    "HookConflict",
    "HookDisposed",
    "InvalidArguments",
    "InvalidInput",
    "InvalidSuspension",
    "LimitExceeded",
    "NotFound",
    "Observation",
    "OutOfBandObservation",
    "ProviderError",
    "Pruned",
    "Queue",
    "Record",
    "RepairRefused",
    "Request",
    "Retraction",
    "Retry",
    "RetryableError",
    "RouterHandle",
    "Run",
    "RunCancelled",
    "RunConflict",
    "RunEnded",
    "RunFailed",
    "RunInfo",
    "RunStalled",
    "Schedule",
    "Step",
    "StepCrashed",
    "StepError",
    "StepInfo",
    "StepRecord",
    "StepTimeout",
    "StoreError",
    "StoreUnavailable",
    "Suspension",
    "UnavailableError",
    "UnreadableValue",
    "UnstorableValue",
    "WaitTimeout",
    "Workflow",
    "candidate",
    "checkpoint",
    "continue_as_new",
    "count_runs",
    "emit",
    "get_run",
    "get_schedule",
    "hook",
    "in_workflow",
    "init",
    "is_replaying",
    "list_runs",
    "list_schedules",
    "log_actor",
    "map",
    "now",
    "patched",
    "prune",
    "random",
    "register_type",
    "route",
    "router",
    "run_id",
    "scheduled_time",
    "send",
    "set_attributes",
    "set_state",
    "shutdown",
    "sleep",
    "step",
    "step_info",
    "suspend",
    "suspension_fingerprint",
    "suspension_middleware",
    "testing",
    "uuid",
    "workflow",
]
