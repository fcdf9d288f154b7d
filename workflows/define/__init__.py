"""What users declare: workflows, steps and retry policies."""
