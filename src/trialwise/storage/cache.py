"""Locates the cache of compiled code and downloaded programs."""

import os
from pathlib import Path

import platformdirs


def get_cache_directory() -> Path:
    if configured := os.environ.get("TRIALWISE_CACHE"):
        return Path(configured).expanduser().absolute()
    return platformdirs.user_cache_path("trialwise", appauthor=False)
