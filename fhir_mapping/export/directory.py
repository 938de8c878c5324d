"""The export directory. If the process is killed, it holds either a complete export or the INCOMPLETE marker."""

import fcntl
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import date, timedelta
from pathlib import Path
from time import monotonic
from typing import BinaryIO, Literal

import msgspec

from fhir_mapping.atomic_writes import sync_to_disk, write_atomically
from fhir_mapping.errors import SourceError
from fhir_mapping.parsing.files import INCOMPLETE_MARKER

MESSAGES_FILE_NAME = "server-messages.txt"
_FORMAT = 1
_WRITE_BUFFER_BYTES = 1 << 20
# Charts fetched long before the rest would seem to have had no admission since.
_MAX_RESUME_AGE = timedelta(days=3)
_INCOMPLETE_TEXT = (
    "This export did not finish, and its records must not be used. Run the same command again to resume it.\n"
)


class ExportRequest(msgspec.Struct, frozen=True):
    server: str
    group: str | None
    patients: tuple[str, ...]
    queries: tuple[str, ...]


class ExportCheckpoint(msgspec.Struct, frozen=True):
    """What an incremental export needs to know about the complete one."""

    method: Literal["bulk", "crawl"]
    server_time: str  # a FHIR instant; the export holds every change made before it
    full_export_date: date
    uses_filters: bool


class ExportState(msgspec.Struct):
    """The progress of an unfinished export."""

    request: ExportRequest
    start_date: date = msgspec.field(name="begun")
    status_url: str | None = None  # of its Bulk Data job
    patients: list[str] | None = None  # the ids of a patient-by-patient export
    final_names: dict[str, str] | None = msgspec.field(default=None, name="ready")  # by part; set once all are fetched
    patient_count: int = msgspec.field(default=0, name="found")
    last_polled: date | None = None  # when its job was last seen running
    omitted_types: list[str] = []  # refused by its job, and fetched by search
    uses_filters: bool = True  # whether its job was, or is to be, started with `_typeFilter`
    unread_types: list[str] = []  # the best-effort inputs that the server refused
    server_time: str | None = None  # the FHIR instant at which reading began
    base: ExportCheckpoint | None = None  # set if the draft is incremental

    @property
    def method(self) -> Literal["bulk", "crawl"]:
        return self.base.method if self.base else "crawl" if self.patients else "bulk"

    def build_checkpoint(self) -> ExportCheckpoint | None:
        if self.server_time is None:
            return None
        full_export_date = self.base.full_export_date if self.base else self.start_date
        return ExportCheckpoint(self.method, self.server_time, full_export_date, self.uses_filters)


class _DirectoryState(msgspec.Struct):
    format: int = _FORMAT
    request: ExportRequest | None = None  # of the complete export in the directory
    files: list[str] = []
    draft: ExportState | None = None
    abandoned_status_url: str | None = None  # of a discarded draft's job, until that is deleted
    checkpoint: ExportCheckpoint | None = None
    unread_types: list[str] = []


class ExportDirectory:
    """Parts are written to a hidden draft, so an earlier export stays usable until its replacement is complete."""

    def __init__(self, path: Path, request: ExportRequest, *, today: date, restart: bool, may_change_ids: bool) -> None:
        self.path, self._draft_directory, self._state_file = (
            path,
            path / ".export" / "draft",
            path / ".export" / "state",
        )
        self._state = state = _load_state(self._state_file)
        self._today = today
        self.draft = state.draft or ExportState(request, today)
        self._start_time = monotonic()
        if self.draft.final_names is None and _drops_only_omitted_types(self.draft, request):
            self.draft.request = request
        idle_time = today - (self.draft.last_polled or self.draft.start_date)
        restart = restart or (self.draft.request == request and idle_time > _MAX_RESUME_AGE)
        # An incremental draft is never resumed, so that its changes cannot be published as a whole export.
        restart = restart or self.draft.base is not None
        if may_change_ids and _differs_only_in_ids(self.draft.request, request):
            restart = True
        self._draft_directory.mkdir(exist_ok=True)
        if self.draft.final_names is not None:
            if self.draft.request == request and not restart:
                return
            self.publish()
            self.draft = ExportState(request, today)
        if state.request:
            earlier = msgspec.structs.replace(state.request, queries=request.queries)
            if earlier != request and not (may_change_ids and _differs_only_in_ids(earlier, request)):
                raise SourceError(f"{path} holds the export of another server or cohort; name a new directory")
        if (
            not restart
            and self.draft.request != request
            and (self.draft.status_url or any(self._draft_directory.iterdir()))
        ):
            raise SourceError(f"{path} holds a different export, unfinished; run that again, or drop it with --restart")
        if state.request is None:
            self._mark_incomplete()
        if restart or state.draft is None or self.draft.request != request:
            self.reset_draft(request)

    @property
    def files(self) -> list[Path]:
        """The files of the last complete export."""
        return [self.path / name for name in self._state.files]

    @property
    def unread_types(self) -> list[str]:
        """The types that the last complete export could not read."""
        return self._state.unread_types

    def get_checkpoint(self, full_export_days: int) -> ExportCheckpoint | None:
        """Return None unless the complete export can be updated, and a full one is neither due nor under way."""
        state, draft = self._state, self.draft
        if not (state.checkpoint and state.request and state.request.queries == draft.request.queries):
            return None
        if draft.status_url or draft.patients or draft.final_names is not None:
            return None
        is_current = 0 <= (self._today - state.checkpoint.full_export_date).days < full_export_days
        return state.checkpoint if is_current and all(path.exists() for path in self.files) else None

    def start_incremental_draft(self, checkpoint: ExportCheckpoint) -> None:
        self.draft.base, self.draft.uses_filters = checkpoint, checkpoint.uses_filters
        self.save()

    def set_unread_types(self, types: Collection[str]) -> None:
        """Add `types` to those that the draft omits. Parts that may hold records of them are discarded."""
        draft = self.draft
        if (new_types := set(types) - set(draft.unread_types)) and draft.final_names is None:
            draft.unread_types = sorted({*draft.unread_types, *new_types})
            if not new_types.issubset(draft.omitted_types):
                self.reset_draft()
            self.save()

    def reset_draft(self, request: ExportRequest | None = None) -> None:
        """Discard the draft's progress. Without `request`, the draft stays the same kind of export."""
        self._state.abandoned_status_url = self.draft.status_url or self._state.abandoned_status_url
        shutil.rmtree(self._draft_directory)
        self._draft_directory.mkdir()
        draft = ExportState(request or self.draft.request, self._get_current_date())
        if request is None:
            draft.unread_types, draft.base = self.draft.unread_types, self.draft.base
        self.draft = self._state.draft = draft
        self.save()

    @property
    def abandoned_status_url(self) -> str | None:
        return self._state.abandoned_status_url

    def clear_abandoned_job(self) -> None:
        self._state.abandoned_status_url = None
        self.save()

    def record_poll(self) -> None:
        """Keep a job that runs for weeks resumable."""
        if self.draft.last_polled != (current_date := self._get_current_date()):
            self.draft.last_polled = current_date
            self.save()

    def _get_current_date(self) -> date:
        return self._today + timedelta(seconds=monotonic() - self._start_time)

    def save(self) -> None:
        with self._open_atomically(self._state_file) as file:
            file.write(msgspec.json.encode(self._state))

    def get_part_path(self, name: str) -> Path:
        """Return the path of a draft part, which exists only once it is completely written."""
        return self._draft_directory / name

    def open_part(self, name: str) -> AbstractContextManager[BinaryIO]:
        return self._open_atomically(self.get_part_path(name))

    @contextmanager
    def _open_atomically(self, path: Path) -> Iterator[BinaryIO]:
        with (
            write_atomically(path, self._state_file.parent) as temp_path,
            open(temp_path, "wb", _WRITE_BUFFER_BYTES, opener=_open_owner_only) as file,
        ):
            yield file

    def replace_messages(self, lines: Iterable[str]) -> None:
        (self.path / MESSAGES_FILE_NAME).unlink(missing_ok=True)
        for line in lines:
            self.add_message(line)

    def add_message(self, line: str) -> None:
        with open(self.path / MESSAGES_FILE_NAME, "a", encoding="utf-8", opener=_open_owner_only) as file:
            print(line, file=file)

    def finish(self, names: dict[str, str], patient_count: int) -> None:
        """Publish the parts under `names`, replacing the previous export."""
        self.draft.final_names, self.draft.patient_count = names, patient_count
        self.save()
        self.publish()

    def publish(self) -> None:
        """Move the parts into the directory. Every step is idempotent, so a later run can complete a killed one."""
        names = self.draft.final_names or {}
        self._mark_incomplete()
        for name in set(self._state.files) - set(names.values()):
            (self.path / name).unlink(missing_ok=True)
        for part, name in names.items():
            if self.get_part_path(part).exists():
                self.get_part_path(part).replace(self.path / name)
        sync_to_disk(self.path)
        (self.path / INCOMPLETE_MARKER).unlink()
        self._state.request, self._state.files, self._state.draft = self.draft.request, sorted(names.values()), None
        self._state.checkpoint, self._state.unread_types = self.draft.build_checkpoint(), self.draft.unread_types
        self.save()
        for leftover in self._draft_directory.iterdir():
            leftover.unlink()

    def _mark_incomplete(self) -> None:
        (self.path / INCOMPLETE_MARKER).write_text(_INCOMPLETE_TEXT, encoding="utf-8")
        sync_to_disk(self.path)


def _load_state(state_file: Path) -> _DirectoryState:
    if not state_file.exists():
        return _DirectoryState()
    try:
        state = msgspec.json.decode(state_file.read_bytes(), type=_DirectoryState)
        if state.format == _FORMAT:
            return state
    except ValueError:
        pass
    raise SourceError(f"{state_file} is damaged or from a newer version; export into a new directory")


def _differs_only_in_ids(earlier: ExportRequest, request: ExportRequest) -> bool:
    """Return whether both requests list their patients, and are equal but for those lists."""
    are_lists_different = bool(earlier.patients and request.patients) and earlier.patients != request.patients
    return are_lists_different and msgspec.structs.replace(earlier, patients=request.patients) == request


def _drops_only_omitted_types(draft: ExportState, request: ExportRequest) -> bool:
    """Return whether the draft's job also serves `request`, as after --no-answers is added."""
    omitted_queries = {query for query in draft.request.queries if query.partition("?")[0] in draft.omitted_types}
    remaining = tuple(
        query for query in draft.request.queries if query in request.queries or query not in omitted_queries
    )
    return msgspec.structs.replace(draft.request, queries=remaining) == request


def is_export_directory(path: Path) -> bool:
    return (path / ".export").is_dir()


def create_export_directory(path: Path) -> None:
    """Create `path` unless it is an export directory already."""
    if path.exists() and not is_export_directory(path) and (not path.is_dir() or any(path.iterdir())):
        raise SourceError(f"{path} already exists and is neither empty nor an earlier export; name a new directory")
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    (path / ".export").mkdir(mode=0o700, exist_ok=True)


@contextmanager
def open_export_directory(
    path: Path, request: ExportRequest, *, today: date, restart: bool = False, may_change_ids: bool = False
) -> Iterator[ExportDirectory]:
    """`may_change_ids` accepts an earlier export of another list of patients."""
    create_export_directory(path)
    with _lock_writer(path):
        yield ExportDirectory(path, request, today=today, restart=restart, may_change_ids=may_change_ids)


def discard_checkpoint(path: Path) -> None:
    """Make the next export into `path` a full one."""
    state_file = path / ".export" / "state"
    with _lock_writer(path):
        state = msgspec.structs.replace(_load_state(state_file), checkpoint=None)
        with write_atomically(state_file) as temp_path, open(temp_path, "wb", opener=_open_owner_only) as file:
            file.write(msgspec.json.encode(state))


def lock_export_directory(path: Path, *, exclusive: bool) -> AbstractContextManager[None]:
    """Lock `path` for a whole run: exclusively to update and rank it, or shared to rank it."""
    mode = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
    return _hold_lock(path / ".export", os.O_RDONLY, mode, f"another run is using {path}; wait until it ends")


def _lock_writer(path: Path) -> AbstractContextManager[None]:
    message = f"another export is writing to {path}"
    return _hold_lock(path / ".export" / "lock", os.O_WRONLY | os.O_CREAT, fcntl.LOCK_EX, message)


@contextmanager
def _hold_lock(path: Path, open_flags: int, mode: int, conflict_message: str) -> Iterator[None]:
    """The operating system releases the lock when the process ends, so a killed run leaves none behind."""
    descriptor = os.open(path, open_flags, 0o600)
    try:
        try:
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SourceError(conflict_message) from None
        yield
    finally:
        os.close(descriptor)


def _open_owner_only(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
