"""An order that needs an approval before a deadline, and is undone if it doesn't ship.

    forerun run examples/order_saga.py:place_order '{"id": "A-17", "item": "piano", "cents": 420000}'

That prints the `forerun answer` command to run in another terminal. A refusal, the deadline, a failed step
and `forerun cancel` all undo what was done, in reverse order.
"""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import dataclass

import forerun as fr

APPROVAL_FROM_CENTS = 100_000


@dataclass
class Order:
    id: str
    item: str
    cents: int


@dataclass
class Decision:
    approved: bool
    by: str


# These steps only print. A real one passes `fr.step_info().idempotency_key` to the service that it calls.


@fr.step
async def reserve(order: Order) -> None:
    print(f"reserved {order.item!r}")


@fr.step
async def release(order: Order) -> None:
    print(f"released {order.item!r}")


@fr.step(barrier=True)  # The log has this step's start before any money moves.
async def charge(order: Order) -> None:
    print(f"charged {order.cents} cents")


@fr.step(barrier=True)
async def refund(order: Order) -> None:
    print(f"refunded {order.cents} cents")


@fr.step(barrier=True)
async def ship(order: Order) -> None:
    print(f"shipped {order.item!r}")


@fr.workflow
async def place_order(order: Order, deadline_seconds: float = 2 * 86_400) -> str:
    fr.set_attributes(order=order.id)
    async with AsyncExitStack() as undo:
        # Each undo is set before its step, which may take effect and still fail or be cancelled.
        # So an undo must be harmless when there is nothing to undo.
        undo.push_async_callback(release, order)
        await reserve(order)
        undo.push_async_callback(refund, order)
        await charge(order)

        if order.cents >= APPROVAL_FROM_CENTS:
            request = {"question": f"Ship {order.item} for {order.cents / 100:.2f}?", "order": order.id}
            try:
                async with asyncio.timeout(deadline_seconds):  # durable: no process waits meanwhile
                    decision = await fr.suspend(request, Decision)
            except TimeoutError:
                return "expired"
            if not decision.approved:
                return f"refused by {decision.by}"

        await ship(order)
        undo.pop_all()
        return "shipped"
