"""Turns lessons into the one model, and that model into records which any process can follow."""
