"""A later version of a parent and its child in repair_flows.py."""

from repair_flows import act

import forerun as fr


@fr.workflow
async def helper(folder):
    return [await act(folder, "greet", "warmly"), await fr.hook("go"), "v2"]


@fr.workflow
async def manager(folder):
    return [*await helper.options(id=folder.name)(folder), "v2"]
