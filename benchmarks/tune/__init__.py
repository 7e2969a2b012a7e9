"""`python -m benchmarks.tune` builds, checks and times configs of one kernel. See docs/tuning.md."""
