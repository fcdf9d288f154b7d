"""The agent on DBOS, in the caller's own process. Its tool is a step, as every tool is on Forerun."""

import sys

from dbos import DBOS
from pydantic_ai.durable_exec.dbos import DBOSDurability
from systems.on_dbos import configure

from agents.bot import add_one, converse, make_agent, measure

configure(sys.argv[1])
agent = make_agent([DBOSDurability()], DBOS.step(name="tool")(add_one))


@DBOS.workflow()
async def conversation(workload: str) -> int:
    return await converse(agent, workload)


DBOS.launch()
measure(conversation, float(sys.argv[2]))
DBOS.destroy()
