"""The training state on disk, from which an interrupted fit resumes to the same result."""

import time
from pathlib import Path

from outlast.errors import InputError
from outlast.io import model_files
from outlast.io.files import PathLike
from outlast.models.deep.weight_keys import flatten_weights, restore_weights
from outlast.numerics.arrays import Vector

FILE_TAG = "Checkpoint"
MAX_WRITE_TIME_FRACTION = 0.1


class Checkpoint:
    """The state of each training stage. `identity` is a hash of the data and the options."""

    def __init__(self, path: PathLike, identity: str) -> None:
        self.path = Path(path)
        self.identity = identity
        self._stages: dict[str, dict[str, Vector]] = {}
        self._next_write_time = 0.0
        if self.path.exists():
            stored = model_files.read_model_file(self.path)
            if stored.kind != FILE_TAG or stored.content["identity"] != identity:
                raise InputError(
                    f"{str(path)!r} is not a checkpoint of these data and options; remove it, or name another."
                )
            self._stages = model_files.decode_value(dict[str, dict[str, Vector]], stored.content["stages"])

    def restore_stage[State](self, stage: str, initial_state: State) -> State:
        return restore_weights(initial_state, self._stages[stage]) if stage in self._stages else initial_state

    def save_stage(self, stage: str, state: object) -> None:
        self._stages[stage] = {name: array.copy() for name, array in flatten_weights(state).items()}
        if (start_time := time.monotonic()) >= self._next_write_time:
            model_files.write_model_file(self.path, FILE_TAG, {"identity": self.identity, "stages": self._stages})
            self._next_write_time = start_time + (time.monotonic() - start_time) / MAX_WRITE_TIME_FRACTION
