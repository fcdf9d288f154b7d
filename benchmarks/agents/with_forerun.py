"""The agent on Forerun, with the defaults, in a run actor of a private Ray."""

import sys

import forerun as fr
from agents.bot import converse, make_agent, measure
from forerun.integrations.pydantic_ai import ForerunDurability

agent = make_agent([ForerunDurability()])


@fr.workflow
async def conversation(workload: str) -> int:
    return await converse(agent, workload)


if __name__ == "__main__":
    fr.init(sys.argv[1])
    measure(conversation.run.aio, float(sys.argv[2]))
    fr.shutdown()
