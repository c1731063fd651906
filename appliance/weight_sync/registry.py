"""Which weights the engine has, where they came from, and how they come back after a restart."""

import hashlib
import logging
import secrets
import time
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from appliance.config.engine import EngineConfig
from appliance.config.errors import StartError, first_line
from appliance.config.weight_files import is_in_tower
from appliance.models.loader import dummy_tensors, find_shards
from appliance.models.weight_table import NamedTensors, WeightTable
from appliance.protocol.commands import RefusedError
from appliance.protocol.weights import FileSets, Version
from appliance.weight_sync.checksum import model_checksum, tensor_checksum
from appliance.weight_sync.files import read_files
from appliance.weight_sync.first_weights import record_first_weights
from appliance.weight_sync.global_weights import GlobalWeights
from appliance.weight_sync.other_history import find_version_left_behind
from appliance.weight_sync.quantization import as_declared
from appliance.weight_sync.released_tables import released_checksum, released_table
from appliance.weight_sync.snapshots import prune_snapshots, write_snapshot
from appliance.weight_sync.staging import StagedTensor, Staging
from appliance.weight_sync.version_files import VersionFiles

log = logging.getLogger(__name__)
_MAX_FILE_SETS = 64  # Past so many partial updates, a version is not read again from their files.


class WeightRegistry:
    """The engine's weight versions: the first, which it loaded at its start, and the active one.

    It keeps files of its own, so that an engine restores its weights with no database.
    """

    def __init__(self, config: EngineConfig, global_weights: GlobalWeights) -> None:
        self.global_weights = global_weights
        self.weights = global_weights.weights
        self._config = config
        self._folder = Path(config.updates.folder)
        self._snapshot_root = Path(config.updates.snapshot_folder or self._folder / "snapshots")
        self._checksums: dict[str, int] = {}  # Of the active tensors, from their first use on.
        # The first checksums of what trainers leave out. While those hold, no older file is needed.
        self._often_frozen = {
            name: tensor_checksum(tensor)
            for name, tensor in self.weights.tensors.items()
            if (config.model.media and is_in_tower(name)) or name.endswith("correction_bias")
        }

        origin = _origin(config, self.weights)
        self.first = Version(
            id=f"wv_{origin}",
            label=config.updates.first_label,
            origin=origin,
            source="start",
            created_at=time.time(),
            recipe=[],
        )
        self.active = self.first
        self.changed_at = 0.0
        self.warning: str | None = None  # Set if the start found other weights than it should.
        self.files = VersionFiles(self._folder, origin)
        # It exists while a transaction is open, so that a restarted engine knows of the loss.
        self.open_transaction_file = self._folder / f"{origin}.unfinished"

    @property
    def fingerprint(self) -> str:
        """A string that is equal for equal weights, in any process."""
        if self._config.dummy_weights and self.active.id == self.first.id:
            return "dummy"
        return self.active.checksum or model_checksum(self.tensor_checksums({}))

    def restore(self) -> None:
        """At the start, loads the version that was active. If it cannot, the first weights stay."""
        for leftover in self._folder.glob("incoming-*"):  # Payloads of interrupted requests.
            leftover.unlink(missing_ok=True)
        change_warning = None if self._config.dummy_weights else self._identify_first_weights()
        if change_warning:
            log.warning("WEIGHTS CHANGED: %s", change_warning)
        if self.files.latest_file.exists():
            self._restore_latest()
        else:
            self.warning = change_warning
        self._warn_of_other_history()

    def read(self, version: Version, *, with_first_weights: bool = True) -> NamedTensors:
        """Yields each of a version's tensors once, from the newest files that have it.

        They come as the table declares them, so a quantized matrix comes as codes and scales.
        Without `with_first_weights`, those that no update has changed are left out.
        """
        if version.recipe is None:
            raise RefusedError("it came over the network, and --weight-snapshots kept no copy")
        if version.origin != self.first.origin:
            raise RefusedError("it belongs to a start with another model or dtype")
        seen: set[str] = set()

        def is_wanted(name: str) -> bool:
            return not seen.issuperset(self.weights.table_names(name))

        # These are generators, so none opens a file before it is its turn.
        sources = [read_files(paths, is_wanted) for paths in version.recipe]
        if with_first_weights:
            sources.append(self._read_first_weights(is_wanted))
        for source in sources:
            if len(seen) == len(self.weights.global_tensors):
                return
            for checkpoint_name, checkpoint_tensor in source:
                for name, tensor in self.weights.table_tensors(checkpoint_name, checkpoint_tensor):
                    name = self.weights.tied_names.get(name, name)
                    if name not in seen:
                        declared = as_declared(self.weights, name, tensor)
                        seen.update(declared)
                        yield from declared.items()

    def tensor_checksums(self, staged: Mapping[str, StagedTensor]) -> dict[str, int]:
        """The checksum of each tensor, as it would be after a commit of `staged`.

        The first call reads the weights, and so must come before the first commit.
        """
        if not self._checksums:
            self._checksums = self.global_weights.initial_checksums()
            if self.active is self.first:
                self.first = replace(self.first, checksum=model_checksum(self._checksums))
                self.active = self.first
        return self._checksums | {name: tensor.checksum for name, tensor in staged.items()}

    def has_checksum(
        self, checksum: str | None, checksums: Mapping[str, int], staged: Mapping[str, StagedTensor]
    ) -> bool:
        """Whether a stored checksum is that of the weights with `staged`, whose are `checksums`."""
        if checksum == model_checksum(checksums):
            return True
        table = released_table(self._config.model, self.weights.global_tensors)
        read = partial(self.global_weights.read, staged=staged)
        return checksum == released_checksum(table, checksums, read)

    def new_version(
        self,
        staged: Mapping[str, StagedTensor],
        *,
        label: str | None,
        source: str,
        file_sets: FileSets | None,
        nonce: str,
    ) -> Version:
        """The version that a commit of `staged` would make. It writes a snapshot if one is due.

        `file_sets` are the files that `staged` came from, or None if any of it came otherwise.
        """
        checksum = model_checksum(self.tensor_checksums(staged))
        recipe = self._recipe(staged, file_sets)
        if recipe is None and self._config.updates.snapshots:
            folder = self._snapshot_root / f"{self.first.origin}-{checksum}"
            read = partial(self.global_weights.read, staged=staged)
            recipe = [write_snapshot(folder, self.weights.global_tensors, read)]
        return Version(
            id=f"wv_{nonce or secrets.token_hex(8)}",
            label=label or f"update-{checksum[:8]}",
            origin=self.first.origin,
            source=source,
            created_at=time.time(),
            checksum=checksum,
            recipe=recipe,
        )

    def commit(
        self, version: Version, staged: Mapping[str, StagedTensor], stagings: list[Staging]
    ) -> None:
        """Copies the staged tensors into the weights, and makes `version` the active one."""
        self.global_weights.commit(staged, stagings)
        self._checksums = self.tensor_checksums(staged)
        self.active = version
        self.warning = None
        self.changed_at = time.time()

    def prune_snapshots(self) -> None:
        """Removes old snapshots. With snapshots off, those of an earlier start are left alone."""
        if num_kept := self._config.updates.snapshots:
            in_use = {Path(paths[0]).parent for paths in self.active.recipe or ()}
            origin = self.first.origin
            prune_snapshots(self._snapshot_root, origin, num_kept=num_kept, in_use=in_use)

    def _recipe(
        self, staged: Mapping[str, StagedTensor], file_sets: FileSets | None
    ) -> FileSets | None:
        """The files from which the weights could be read again after this update, if any."""
        left_out = self.weights.global_tensors.keys() - staged.keys()
        replaces_all = all(
            self._checksums[name] == self._often_frozen.get(name) for name in left_out
        )
        older_sets = [] if replaces_all else self.active.recipe
        if file_sets is None or older_sets is None:
            return None
        recipe = file_sets + older_sets
        return recipe if len(recipe) <= _MAX_FILE_SETS else None

    def _restore_latest(self) -> None:
        label = "unknown"
        may_have_written = False
        try:
            version = self.files.read_latest()
            label = version.label
            if version.id == self.first.id:
                return
            may_have_written = bool(version.recipe)
            self._assign_all(self.read(version, with_first_weights=False))
            if not self.has_checksum(version.checksum, self.global_weights.initial_checksums(), {}):
                is_text_only = self._config.model.has_towers and not self._config.model.media
                other_cause = ", or it was made with the tower loaded" if is_text_only else ""
                raise RefusedError(f"its files have changed{other_cause}")
            self.changed_at = self.files.latest_file.stat().st_mtime
            self.active = version
            log.info("Serving the weight version %r", label)
        except (RefusedError, OSError, ValueError, KeyError, RuntimeError) as error:
            if may_have_written:
                self._assign_all(self.read(self.first))
            self.warning = (
                f"the weight version {label!r} was active, and cannot be restored "
                f"({first_line(error)}): serving {self.first.label!r}, the first weights"
            )
            log.error("WEIGHTS LOST: %s", self.warning)

    def _warn_of_other_history(self) -> None:
        """Warns if an update was active until a flag that changes the table came or went."""
        scales = set(self.weights.scales_names.values())
        how = "without" if scales else "with"
        self._warn_if_left_behind("quantized", scales, f"{how} --quantization")
        if self._config.model.has_towers:
            in_tower = set(filter(is_in_tower, self.weights.global_tensors))
            how = "with" if in_tower else "without"
            self._warn_if_left_behind("towers", in_tower, f"{how} --language-model-only")

    def _warn_if_left_behind(self, kind: str, names: set[str], other_start: str) -> None:
        """`names` are this start's tensors of that kind."""
        plain_origin = _origin(self._config, self.weights, without=names)
        version = find_version_left_behind(self._folder, self.first.origin, plain_origin, kind)
        if not version:
            return
        warning = (
            f"the weight version {version.label!r} was active {other_start}, and comes back "
            f"only in such a start: serving {self.active.label!r} until you send or load it again"
        )
        log.error("WEIGHTS LOST: %s", warning)
        self.warning = f"{self.warning}; {warning}" if self.warning else warning

    def _assign_all(self, tensors: NamedTensors) -> None:
        for name, tensor in tensors:
            self.global_weights.assign(name, tensor)

    def _identify_first_weights(self) -> str | None:
        """Names the first version by its values, since other weights in the same files are another.

        Returns a warning if they are not those of the very first start.
        """
        first = self.first
        model_folder = Path(self._config.model.folder)
        record = record_first_weights(
            self._folder / f"{first.origin}.first",
            find_shards(model_folder),
            self.global_weights.initial_checksums,
            partial(self.has_checksum, staged={}),
        )
        has_changed = record.current != record.original
        label = f"{first.label}-{record.current[:8]}" if has_changed else first.label
        version_id = "wv_" + _short_hash(f"{first.origin} {record.current}")
        self.first = replace(first, id=version_id, label=label, checksum=record.current)
        self.active = self.first
        if not has_changed:
            return None
        return (
            f"the files in {model_folder} no longer hold {first.label!r}: "
            f"their weights are {label!r}"
        )

    def _read_first_weights(self, is_wanted: Callable[[str], bool]) -> NamedTensors:
        if self._config.dummy_weights:
            yield from dummy_tensors(self.weights)
            return
        weights = self.weights
        known_names = weights.global_tensors.keys() | weights.tied_names.keys()

        def was_loaded(name: str) -> bool:
            """Quantizing skips some tensors, such as unused scales."""
            return is_wanted(name) and not known_names.isdisjoint(weights.table_names(name))

        try:
            shards = find_shards(Path(self._config.model.folder))
            yield from weights.reread() or read_files(map(str, shards), was_loaded)
        except StartError:
            raise RefusedError("the files that the appliance started with have gone") from None


def _origin(config: EngineConfig, weights: WeightTable, without: Collection[str] = ()) -> str:
    """A hash of what the engine starts with. Stored files are named by it: keep it as it is."""
    tensors = weights.global_tensors
    table = released_table(config.model, tensors)
    shapes = sorted((name, *tensor.shape) for name, tensor in table.items() if name not in without)
    dtype = next(iter(tensors.values())).dtype
    start = config.model.folder, shapes, config.dummy_weights, dtype, config.updates.first_label
    return _short_hash(str(start) + config.updates.model_id)


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
