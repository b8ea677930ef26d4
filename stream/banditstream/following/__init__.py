"""Holds a copy of the model in any process, and learns in one of them."""
