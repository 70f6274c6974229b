"""Evaluation by the benchmarks' official protocols: one `Evaluator` subclass per task."""
