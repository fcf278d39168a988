"""The sizes and patiences that are no user's choice, in one place so that tests can shrink them."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(slots=True)
class Config:
    file_bytes: int = 64 << 20  # Of a version's files, and the least that is copied at once.
    copy_bytes: int = 16 << 20  # Of a new base's files, one of which is in memory at a time.
    watched_bytes: int = 4 << 20  # From here on, a tensor that is no table is copied behind too.
    compared_bytes: int = 1 << 20  # And from here on, its rows are compared.
    share_bytes: int = 1 << 20  # The least of a replicated tensor that is worth another writer.
    block_bytes: int = 32 << 20  # What a reader holds at a time of a model that may not fit.
    parallel_bytes: int = 8 << 20  # Below this, starting a thread costs more than it saves.
    split_bytes: int = 4 << 20  # From here on, threads share the filling of one tensor.
    transfer_bytes: int = 32 << 20  # Of a block on its way to or from a device.
    pinned_bytes: int = 1 << 30  # Of a buffer. Torch rounds it to a power of two, and keeps it.
    manifest_bytes: int = 256 << 20
    state_bytes: int = 256 << 20
    plan_bytes: int = 64 << 20
    rng_states: int = 128  # That a position keeps for a replay, of about 7 kB each.
    cleanup_backlog: int = 16  # Commits. Then the writer waits, or a slow store would fill up.
    abandoned_seconds: float = 24 * 3600  # Whoever wrote a file so long ago will not name it now.
    request_seconds: float = 30.0  # For a request to a store, and one more for each megabyte.
    reader_seconds: float = 60.0  # For which a replica's readers may keep an update waiting.
    # How long a rank whose hook failed waits for the others. They may be stuck in a collective of
    # that hook, which only this rank's exit can end.
    hook_patience: float = 5.0


CONFIG = Config()
