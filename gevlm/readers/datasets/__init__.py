"""Readers for language datasets, with one module per dataset. `registry` lists them."""
