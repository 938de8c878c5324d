"""Read a large table in a second process, while this one converts the batches that were already read.

A worker pool does not fit: a file is read in sequence, and its batches must arrive in order.
"""

import gc
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Generator

from fhir_mapping.errors import SourceError
from fhir_mapping.tables.batches import TextBatch, iter_text_columns
from fhir_mapping.tables.layout import BoundTable

# Below this size, starting the process takes longer than it saves.
_MIN_FILE_BYTES = 32 << 20


def read_text_batches(table: BoundTable) -> Generator[TextBatch, None, None]:
    source = table.table.source
    # A loaded workbook cannot be sent to another process.
    if source.sheet is not None or source.path.stat().st_size < _MIN_FILE_BYTES:
        yield from iter_text_columns(table)
        return
    # In its own session the process receives no Ctrl-C, so only this one reacts.
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
    ) as process:  # fmt: skip
        assert process.stdin and process.stdout
        try:
            with process.stdin:
                pickle.dump(table, process.stdin)
            while (message := pickle.load(process.stdout)) is not None:
                if isinstance(message, SourceError):
                    raise message
                yield message
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise SourceError(f"the process that read {source} died, perhaps for lack of memory") from None
        finally:
            process.kill()


def _send_batches() -> None:
    """Read a BoundTable from stdin. Write its batches to stdout, and then None or a SourceError."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # exit silently if the parent was killed
    gc.disable()  # rows form no cycles

    def send_message(message: TextBatch | SourceError | None) -> None:
        pickle.dump(message, sys.stdout.buffer)
        sys.stdout.buffer.flush()

    try:
        for batch in iter_text_columns(pickle.load(sys.stdin.buffer)):
            send_message(batch)
        send_message(None)
    except SourceError as error:
        send_message(error)


if __name__ == "__main__":
    _send_batches()
