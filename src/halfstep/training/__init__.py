"""Builds a trainer, runs its steps, and keeps the run folder."""
