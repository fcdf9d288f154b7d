"""The agent, and the workflow that is one conversation with it."""

import os
import sqlite3
from contextlib import closing
from dataclasses import dataclass

from pydantic_ai import Agent, AgentRunError, ModelMessage, ModelRetry, capture_run_messages
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import forerun as fr
from forerun.integrations.pydantic_ai import ForerunDurability, ModelCandidate, RouteModel

ORDERS = {"A-17": "a piano stool for $89, delivered on Monday", "B-4": "a metronome for $25, not yet shipped"}
TURNS_IN_A_LOG = 20


class Endpoint(ModelCandidate):
    """An OpenAI-compatible server. Its key is read here, in the candidate, so it is never stored."""

    def __init__(self, prefix: str) -> None:
        key = os.environ.get(f"{prefix}_API_KEY", "none")
        provider = OpenAIProvider(base_url=os.environ[f"{prefix}_URL"], api_key=key)
        super().__init__(OpenAIChatModel(os.environ[f"{prefix}_MODEL"], provider=provider))


llm = fr.route(
    "chat",
    {"primary": fr.candidate(Endpoint, "PRIMARY"), "backup": fr.candidate(Endpoint, "BACKUP")},
    timeout=120,
)
agent = Agent(
    RouteModel(llm),
    name="support",
    instructions="You help the customers of a music shop. Be brief.",
    capabilities=[ForerunDurability(stream="tokens")],
)


@agent.tool_plain
async def look_up_order(order: str) -> str:
    """Says what an order holds and where it is."""
    return ORDERS.get(order, f"There is no order {order}.")


@agent.tool_plain(requires_approval=True)
def refund(order: str) -> str:
    """Pays an order back."""
    if order not in ORDERS:
        raise ModelRetry(f"There is no order {order}.")
    # The table stands for a payment service. A crash can repeat this step, but then the key is the same.
    with closing(sqlite3.connect("refunds.db")) as db, db:
        db.execute("create table if not exists refunds (key text primary key, order_id text)")
        db.execute("insert or ignore into refunds values (?, ?)", (fr.step_info().idempotency_key, order))
    return f"Order {order} is refunded."


@dataclass
class Turn:
    question: str
    answer: str


@fr.workflow
async def chat(history: list[ModelMessage] | None = None, turns: list[Turn] | None = None) -> None:
    """Between messages, and while an approval is open, the run holds no process."""
    turns = turns or []
    async for request in fr.hook("say", str, reply=str):
        # This keeps a failed turn's messages too, so the agent knows of a refund that it has made.
        with capture_run_messages() as messages:
            try:
                answer = (await agent.run(request.value, message_history=history)).output
            except (AgentRunError, fr.UnavailableError, fr.ProviderError, TimeoutError):
                answer = "Sorry, I couldn't finish that. Please try again."
        history = messages
        turns.append(Turn(request.value, answer))
        fr.set_state(turns)
        request.reply(answer)
        if len(turns) % TURNS_IN_A_LOG == 0:  # A short log keeps a replay quick.
            fr.continue_as_new(history, turns)
