"""LangGraph's async graphs as workflow code. The testing kit replays every run."""

import operator
from typing import Annotated, TypedDict

from langchain_core.messages import AIMessage
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Send

import forerun as fr

looked_up = []


class Research(TypedDict):
    topics: list[str]
    notes: Annotated[list[str], operator.add]


@fr.step
def look_up(topic):
    looked_up.append(topic)
    return topic.upper()


async def fan_out(state):
    return [Send("read", topic) for topic in state["topics"]]


async def read(topic):
    return {"notes": [await look_up(topic)]}


async def review(state):
    return {"topics": await fr.suspend({"notes": state["notes"]}, list[str])}


builder = StateGraph(Research).add_node(read).add_node(review).add_edge("read", "review")
research = builder.add_conditional_edges(START, fan_out).add_conditional_edges("review", fan_out).compile()


@fr.workflow
async def researching(topics):
    return (await research.ainvoke({"topics": topics}))["notes"]


def test_a_graph_fans_out_loops_and_suspends(local):
    looked_up.clear()
    run = researching.start(["a", "b", "c"])
    for more in (["d", "e"], []):
        wait = run.next_suspension()
        local.skip(30 * 86400)
        run.answer(wait.id, more)
    assert run.result() == list("ABCDE") and sorted(looked_up) == list("abcde")


@fr.step
async def answer(messages):
    return AIMessage(f"turn {len(messages)}")


async def talk(state):
    return {"messages": [await answer(state["messages"])]}


async def go_on(state):
    return END if len(state["messages"]) > 3 else "talk"


chat = StateGraph(MessagesState).add_node(talk).add_edge(START, "talk").add_conditional_edges("talk", go_on)


@fr.workflow
async def chatting():
    updates = chat.compile().astream({"messages": [("user", "hello")]}, stream_mode="updates")
    return [each["talk"]["messages"][0].content async for each in updates]


def test_messages_keep_the_ids_that_the_graph_gives_them(local):
    """Each gets a `uuid4`, and is then a step's argument, which a replay compares."""
    assert chatting.run() == ["turn 1", "turn 2", "turn 3"]
