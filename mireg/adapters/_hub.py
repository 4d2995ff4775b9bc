"""What the Hugging Face loaders share."""

from typing import Any

_DOWNLOAD_OPTIONS = "cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token"


def download_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those of a loader's keywords that say where its files are."""
    return {key: kwargs[key] for key in _DOWNLOAD_OPTIONS if key in kwargs}
