"""One member of the consumer group: drives the engine and commits what it does, exactly once."""
