"""Speed, memory and leaks, beside Terraform. The method is in docs/benchmarks.md."""
