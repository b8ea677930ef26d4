"""The engine: records and the time go in, records come out. It does no I/O."""
