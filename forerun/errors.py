"""The errors that Forerun raises."""

from datetime import timedelta

# Where a value fails its schema: each path, such as `$.lines[0].price`, with what is wrong there.
Faults = tuple[tuple[str, str], ...]


class ForerunError(Exception):
    """The base of every error that Forerun raises."""


class DefinitionError(ForerunError):
    """A workflow, step or route is written in a way that Forerun can't run."""


class InvalidInput(ForerunError, ValueError):
    """An argument, option or payload is wrong. Nothing was stored."""

    faults: Faults = ()


class InvalidArguments(InvalidInput, TypeError):
    """A call doesn't fit the workflow's signature or annotations."""


class LimitExceeded(InvalidInput):
    """Something is past one of the documented limits."""


class UnstorableValue(InvalidInput, TypeError):
    """A value has a type that the log can't keep."""


class InvalidSuspension(InvalidInput):
    """`suspend` was given a request or a schema that can't be kept. No wait was opened."""


class SuspensionTooLarge(InvalidSuspension, LimitExceeded):
    """A suspension's request or schema is past a limit."""


class SuspensionTypeUnknown(InvalidSuspension, DefinitionError):
    """A suspension's schema is a type that pydantic can't check."""


class UnreadableValue(ForerunError):
    """A stored value can't be built again here."""


class StoreError(ForerunError):
    """The store can't be used: it is corrupt, unwritable or from a newer release."""


class StoreUnavailable(StoreError):
    """The store is locked, full or unreachable for now. The same write may work later."""


class EngineError(ForerunError):
    """The engine could not be started or reached."""


class WaitTimeout(ForerunError, TimeoutError):
    """A call that waits reached its `timeout`. The run is unaffected."""


class NotFound(ForerunError, LookupError):
    """No run, hook token, step or schedule has that name."""


class RunConflict(ForerunError):
    """The id belongs to a run of another workflow or with other arguments."""


class RunEnded(ForerunError):
    """The run has ended, so it can't take this write."""


class RunFailed(ForerunError):
    """The workflow raised. `cause` is its exception, and `traceback` is where it came from."""

    cause: BaseException
    traceback: str


class RunCancelled(ForerunError):
    """The run was cancelled or killed."""


class RunStalled(ForerunError):
    """The run can't go on until someone repairs it. Nothing in its log is lost."""


class Divergence(ForerunError):
    """The code doesn't make the decisions that the log records."""


class RepairRefused(ForerunError):
    """A retry or fork might repeat or hide an effect. The message names the steps. Nothing was changed."""


class AnswerRefused(ForerunError):
    """An answer was not accepted. The message lists each failing path, and so does `faults`."""

    faults: Faults = ()


class AnswerTooLarge(AnswerRefused, LimitExceeded):
    """An answer is past a limit."""


class HookConflict(ForerunError):
    """Another hook holds this token."""


class HookDisposed(ForerunError):
    """The hook was disposed, or another hook took its token."""


class StepError(ForerunError):
    """Stands for an exception that can't be built again. The message names its type."""


class StepCrashed(ForerunError):
    """The process that ran the step died before the step had an outcome."""


class StepTimeout(ForerunError, TimeoutError):
    """One attempt of a step took longer than its `timeout`."""


class FatalError(ForerunError):
    """Raised by a step to fail without a retry."""


class RetryableError(ForerunError):
    """Raised by a step to be retried, and not before `retry_after` has passed."""

    def __init__(self, message: str = "", retry_after: float | timedelta | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after.total_seconds() if isinstance(retry_after, timedelta) else retry_after


def invalid_value(message: str, faults: Faults, *, is_answer: bool) -> AnswerRefused | InvalidInput:
    """The error for an answer or a message that fails validation."""
    error = AnswerRefused(message) if is_answer else InvalidInput(message)
    error.faults = faults
    return error
