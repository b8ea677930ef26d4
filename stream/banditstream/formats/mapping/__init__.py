"""Turns a team's own JSON events into native ones, as `[input]` says. It does no I/O."""
