"""The run folder: metrics, summary, progress display and report."""
