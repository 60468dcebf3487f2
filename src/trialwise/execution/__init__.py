"""Runs work in threads, process pools or on a Dask cluster, and loads users' code."""
