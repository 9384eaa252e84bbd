"""A run that serves as another run's frozen part keeps those weights, however it is trained on."""

import hashlib
import os
import shutil
from pathlib import Path

from colofast.files import staged
from colofast.store.folders import CONFIG_FILE, WEIGHTS_FILE
from colofast.store.lineage import state_file

KEPT_FOLDER = "kept"


def keep_model(source: str) -> str:
    """The name to record for `source`: for a run or one of its checkpoints, a lasting copy under `RUN/kept`.

    Resuming a run replaces its model and deletes its checkpoints. Anything else is recorded as it is.
    """
    folder = Path(source).expanduser().resolve()
    run = folder.parents[1] if folder.parent.name == "checkpoints" else folder
    if not ((run / "checkpoints").is_dir() and (folder / WEIGHTS_FILE).is_file() and os.access(run, os.W_OK)):
        return source
    with (folder / WEIGHTS_FILE).open("rb") as weights:
        kept = run / KEPT_FOLDER / hashlib.file_digest(weights, "sha256").hexdigest()[:12]
    if not kept.exists():
        with staged(kept, overwrite=True) as temporary:
            temporary.mkdir()
            for name in CONFIG_FILE, WEIGHTS_FILE:
                shutil.copy(folder / name, temporary)
            # Its record of whose video it learnt from, which a run that is started afresh would lose too.
            if state := state_file(folder):
                shutil.copy(state, temporary)
    return str(kept)
