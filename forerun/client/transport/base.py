"""What a client needs of a transport, and what the Ray and store transports need of their connection."""

from collections.abc import Sequence
from typing import Protocol

from forerun.actors.cluster.address import Address
from forerun.actors.cluster.store_access import StoreAccess
from forerun.client.pending import Pending
from forerun.storage.model.requests import Outcome


class Transport(Protocol):
    """Carries a client's requests to an engine. Any thread may call it."""

    uses_ray: bool  # Whether the engine's runs and routes live in Ray actors.

    @property
    def address(self) -> Address:
        """The store, and the engine too while its actors can be reached."""

    @property
    def environment(self) -> str | None:
        """The id of the environment that a run which starts now gets, or None before `announce`."""

    def submit(self, new: Sequence[Pending]) -> None:
        """Queues requests, which leave at the next `flush`."""

    def flush(self) -> None:
        """Sends what is queued, without waiting for the outcomes."""

    def forget(self, abandoned: Sequence[Pending]) -> None:
        """Drops requests whose caller has stopped waiting. Their writes may still be stored."""

    def ensure_engine(self, start: bool = True) -> bool:
        """Finds the store's engine, or starts one if `start` allows. Returns whether one is live."""

    def announce(self) -> str:
        """Makes this program's environment known to the engine, and returns its id."""

    def stop_engine(self, grace: float) -> None:
        """Ends the store's engine, giving running steps `grace` seconds."""

    def wind_down(self, grace: float, exiting: bool) -> None:
        """If the engine ends with this client, lets its running steps finish."""

    def close(self) -> None:
        """Fails what is pending, and ends an engine that lives with this client."""


class PendingOwner(Protocol):
    """Keeps the pending requests, so that they outlive a switch between Ray and the store."""

    @property
    def access(self) -> StoreAccess: ...

    def settle(self, outcomes: Sequence[tuple[Pending, Outcome | Exception]]) -> None:
        """Gives outcomes to those of the requests that are still pending."""

    def fail_all(self, error: Exception) -> None:
        """Raises this error to every caller that is waiting."""

    def unlink(self) -> None:
        """Gives up on the log actors. Requests go through the store until they are back."""

    def pending_for_store(self) -> list[Pending]:
        """Every pending request, or none while they go to log actors."""

    def announce_if_needed(self) -> None:
        """Makes this program's environment known, if it may come to start an engine."""

    def ensure_engine(self, start: bool = True) -> bool:
        """As `Transport.ensure_engine`."""
