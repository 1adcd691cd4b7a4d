"""`looptir cache`."""

from __future__ import annotations

import argparse

from looptir.cli.outcome import Outcome, table
from looptir.target.cache import cache_entries, cache_folder, cache_limit, clear_cache


def cache(options: argparse.Namespace) -> Outcome:
    is_clearing = options.action == "clear"
    removed = clear_cache() if is_clearing else []
    entries, folder, limit = cache_entries(), str(cache_folder()), cache_limit()
    size = sum(entry.size for entry in entries)
    rows = {"folder": folder, "entries": len(entries), "size": f"{_mib(size)} of {_mib(limit)}"}
    data = {"folder": folder, "entries": len(entries), "bytes": size, "limit_bytes": limit}
    if is_clearing:
        rows["removed"] = f"{len(removed)}, of {_mib(sum(entry.size for entry in removed))}"
        data["removed"] = len(removed)
    return Outcome(table(rows), data, exit_code=1 if is_clearing and entries else 0)


def _mib(size: int) -> str:
    return f"{size / 2**20:.1f} MiB"
