"""The benchmarks behind docs/benchmarks.md, which gives their method."""
