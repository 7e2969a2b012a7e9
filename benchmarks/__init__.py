"""`python -m benchmarks` times ops and models beside their peers. docs/benchmarks.md has the method."""
