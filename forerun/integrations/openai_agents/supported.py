"""All that the integration uses of the SDK's without a public name. Importing this checks for it."""

import agents  # noqa: F401  # If it isn't installed, this gives the usual error.

from forerun.integrations.internals import require

require(
    "openai-agents",
    "agents.run_internal.turn_preparation:get_model(agent, run_config)",
    "agents.run_internal.run_loop:get_model(agent, run_config)",
    "agents.run_internal.tool_execution:_FunctionToolBatchExecutor.execute(self)",
    "agents.run_internal.tool_execution:_FunctionToolBatchExecutor.task_states",
    "agents.run_internal.tool_execution:_FunctionToolTaskState.invoke_task",
    "agents:RunResultStreaming._finish_stream_cleanup(self, cancelled)",
    "agents.util._approvals:evaluate_function_tool_approval",
    "agents.agent_tool_state:get_agent_tool_state_scope(context)",
    "agents.agent_tool_state:consume_agent_tool_run_result(tool_call, scope_id)",
    "agents:Model._get_request_settings",
    "agents:Handoff._agent_ref",
    "agents:OpenAIChatCompletionsModel._client",
    "agents:OpenAIResponsesModel._client",
)
