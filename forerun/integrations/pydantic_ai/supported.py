"""All that the integration uses of Pydantic AI's without a public name. Importing this checks for it."""

import pydantic_ai  # noqa: F401  # If it isn't installed, this gives the usual error.

from forerun.integrations.internals import require

require(
    "pydantic-ai-slim",
    "pydantic_ai._utils:_disable_threads",
    "pydantic_ai.durable_exec:BaseDurabilityCapability._records_wrapper_toolset_leaves",
    "pydantic_ai.durable_exec:BaseDurabilityCapability._delivers_failed_unit_side_effects",
    "pydantic_ai.durable_exec:BaseDurabilityCapability._extra_models",
    "pydantic_ai:Agent._override_model",
    "pydantic_ai:ConcurrencyLimiter._max_queued",
    "pydantic_ai.models:Model._answers_requests_itself",
    "pydantic_ai._function_schema:FunctionSchema.function",
    "pydantic_ai.toolsets.function:FunctionToolsetTool.call_func",
    "pydantic_ai.models:StreamedResponse._parts_manager",
    "pydantic_ai.models:StreamedResponse._usage",
)
