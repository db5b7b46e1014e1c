"""The pieces of `benchmarks/gpu_report.py`. Each runs in a process of its own."""
