"""Takes each input record to the shard that owns its id, and notes when it came."""
