"""`arena check`, which runs an agent as a round would and diagnoses its problems."""
