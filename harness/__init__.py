"""Real Ray clusters, S3 servers and training jobs on one machine, for the tests, the demo and the benchmarks."""
