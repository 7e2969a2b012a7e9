"""`python -m benchmarks.tune` checks and times configs of one kernel. See docs/contributing/tuning.md."""
