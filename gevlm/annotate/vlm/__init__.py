"""Annotation by a vision-language model (VLM) behind an OpenAI-compatible API."""
