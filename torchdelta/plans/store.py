"""Sharding plans as JSON files, each named by its job and the hash of the planner's inputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torchdelta.config import CONFIG
from torchdelta.errors import PlanFileError, PlanMismatchError, TorchDeltaError, describe
from torchdelta.plans import file as plan_file
from torchdelta.plans.differences import differences
from torchdelta.plans.file import StoredPlan
from torchdelta.storage.directory import PathLike, StorageOptions
from torchdelta.storage.stores import open_directory

_MOST_LISTED = 8


class PlanStore:
    """A directory of plans on any fsspec file system. Plans and contexts are plain JSON.

    No call is collective, and any thread or process may make one.

    Examples:
        >>> store = td.PlanStore("runs/plans")
        >>> name = store.save("ranker", {"users": [0, 1]}, {"ranks": 2})
        >>> store.load("ranker", {"ranks": 2})
        {'users': [0, 1]}
    """

    def __init__(self, path: PathLike, *, storage_options: StorageOptions = None) -> None:
        self._directory = open_directory(path, storage_options)
        self.path = path

    def name(self, job: str, context: Mapping[str, Any]) -> str:
        """`<job>-<hash of context>.json`, whether or not it is stored."""
        return plan_file.name_for(plan_file.checked_job(job), plan_file.plain_context(context))

    def save(self, job: str, plan: Any, context: Mapping[str, Any]) -> str:
        """Stores the plan atomically, over any for the same inputs, and returns its name."""
        name, content = plan_file.encode(job, plan, context)
        with self._using(f"write {self._directory.path(name)}"):
            self._directory.commit(name, content, replace=True)
        return name

    def load(self, job: str, context: Mapping[str, Any]) -> Any:
        """The plan for these inputs, or None if the job has no plans at all.

        Raises PlanMismatchError if it has them only for other inputs, and PlanFileError if the
        file for these is not sound.
        """
        name, names = self.name(job, context), self.names(job)
        if name in names:
            return self.read(name).plan
        if names:
            raise PlanMismatchError(self._explain(job, plan_file.plain_context(context), names))
        return None

    def names(self, job: str | None = None) -> list[str]:
        """The sorted names of one job's plans, or of all. Opens none of them."""
        if job is not None:
            plan_file.checked_job(job)
        with self._using(f"list {self._directory.root}"):
            matches = map(plan_file.NAME.fullmatch, self._directory.names())
        return sorted(match[0] for match in matches if match and job in (None, match[1]))

    def read(self, name: str) -> StoredPlan:
        """One file by its name, checked. Raises PlanFileError."""
        if not plan_file.NAME.fullmatch(name):
            raise ValueError(f"{name!r} is not a plan's name, which is <job>-<hash>.json.")
        path = self._directory.path(name)
        with self._using(f"read {path}"):
            try:
                stored = plan_file.parse(self._directory.read(name, CONFIG.plan_bytes), path)
            except ValueError as error:
                raise PlanFileError(
                    f"{path} is damaged: {error}. Delete it to plan again."
                ) from error
        if stored.name != name:
            raise PlanFileError(
                f"{path} was renamed: it holds the plan {stored.name}. "
                "Give it that name back, or delete it to plan again."
            )
        return stored

    @contextmanager
    def _using(self, purpose: str) -> Iterator[None]:
        try:
            yield
        except TorchDeltaError:
            raise
        except Exception as error:  # Each file system has types of its own.
            raise PlanFileError(
                f"cannot {purpose}: {describe(error)}. Check the name, and your access to it."
            ) from error

    def _explain(self, job: str, context: dict[str, Any], names: list[str]) -> str:
        compared, faults = [], []
        for name in names:
            try:
                compared.append((name, differences(self.read(name).context, context)))
            except PlanFileError as error:
                faults.append(str(error))
        lines = [f"job {job!r} has plans in {self._directory.root}, but none for these inputs."]
        if compared:
            name, changes = min(compared, key=lambda pair: len(pair[1]))
            lines.append(f"The nearest is {name} (stored -> now):")
            lines += [f"  {change}" for change in changes[:_MOST_LISTED]]
            if len(changes) > _MOST_LISTED:
                lines.append(f"  and {len(changes) - _MOST_LISTED:,} more")
        cure = "Put the inputs back, use another job name, or plan again with `replan=True`."
        return "\n".join([*lines, *faults[:_MOST_LISTED], cure])
