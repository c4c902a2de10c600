"""The names of an experiment's finished pieces: each is a digest of all that went into it."""

import hashlib
from typing import Any

import msgspec

from costmodel import __version__
from costmodel.features.sets import Features

VERSION = 1
"""Part of every digest, so files of another format are never opened."""


def digest(*parts: Any) -> str:
    return hashlib.sha256(msgspec.json.encode([VERSION, __version__, *parts], order="sorted")).hexdigest()[:32]


def meaning(features: Features) -> Any:
    """What a digest must cover for these columns to mean the same."""
    return [features, features.versions, features.names]
