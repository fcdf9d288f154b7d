"""The errors of routes."""

from forerun.errors import FatalError, ForerunError, RetryableError
from forerun.workflows.define.retry import Duration
from forerun.workflows.failover.verdicts import check_labels


class ProviderError(ForerunError):
    """Raised by a candidate to say how its failure is routed.

    `kind`, or else `status`, picks the usual treatment, and each flag that is given overrides its
    part. `retry_after` is a duration or the text of a Retry-After header.
    """

    def __init__(
        self,
        message: str = "",
        *,
        status: int | None = None,
        retryable: bool | None = None,
        failover: bool | None = None,
        circuit_failure: bool | None = None,
        retry_after: Duration | str | None = None,
        kind: str | None = None,
    ) -> None:
        check_labels("" if kind is None else kind, status)
        super().__init__(message)
        self.status = None if status is None else int(status)
        self.retryable = retryable
        self.failover = failover
        self.circuit_failure = circuit_failure
        self.retry_after = retry_after
        self.kind = kind


class UnavailableError(RetryableError):
    """Every candidate was skipped. The first is back at `until`, which is `retry_after` seconds away."""

    def __init__(
        self, message: str = "", retry_after: Duration | None = None, until: float | None = None
    ) -> None:
        super().__init__(message, retry_after)
        self.until = until


class AfterOutputError(FatalError):
    """A stream failed after its reader had seen output, so starting again would repeat that output."""

    @property
    def error(self) -> BaseException | None:
        """The stream's own error."""
        return self.__cause__
