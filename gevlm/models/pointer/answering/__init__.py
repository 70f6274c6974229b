"""Answers to free-form questions, learned from datasets of questions. docs/model.md describes the networks."""
