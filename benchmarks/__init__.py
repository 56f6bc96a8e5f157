"""Speed, memory and accuracy beside other CPU engines. Run `python -m benchmarks --help`."""
