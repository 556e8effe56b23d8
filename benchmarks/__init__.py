"""Paired benchmarks, one-shot measurements and a soak test. Linux only; see `python -m benchmarks --help`."""
