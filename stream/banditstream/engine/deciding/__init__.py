"""Chooses arms with a model that is already solved. Nothing here waits."""
