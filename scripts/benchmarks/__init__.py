"""The benchmarks behind `scripts/bench`, and helpers that the interoperability tests share."""
