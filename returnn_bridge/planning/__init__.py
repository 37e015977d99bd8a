"""Stages that need only lengths: pure functions on arrays, and the stage that applies each."""
