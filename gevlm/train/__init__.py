"""Training on Ray Train with DeepSpeed. `run.py` is the entry point, and `trainer.py` has the training loop."""
