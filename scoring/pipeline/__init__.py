"""The entry points that the orchestrator calls: session planning, scoring and comparison."""
