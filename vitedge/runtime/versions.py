"""Comparing versions, with nothing but the standard library."""

from __future__ import annotations

import re


def parse_version(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", text)[:3])
