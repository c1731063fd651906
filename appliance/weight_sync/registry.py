"""Which weights the engine has, where they came from, and how they come back after a restart."""

import hashlib
import logging
import secrets
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from appliance.config.engine import EngineConfig
from appliance.config.errors import StartError, first_line
from appliance.models.loader import dummy_tensors, find_shards
from appliance.protocol.commands import RefusedError
from appliance.protocol.weights import Version
from appliance.weight_sync.checksum import checksum
from appliance.weight_sync.files import Tensors, read_files, write_snapshot
from appliance.weight_sync.first_weights import sight
from appliance.weight_sync.global_weights import GlobalWeights
from appliance.weight_sync.staging import Staged, Staging
from appliance.weight_sync.version_files import VersionFiles

log = logging.getLogger(__name__)
_MAX_LAYERS = 64


class WeightRegistry:
    """It keeps files of its own, so that an engine restores its weights with no database."""

    def __init__(self, config: EngineConfig, whole: GlobalWeights) -> None:
        self._config = config
        self.whole, self.weights = whole, whole.weights
        self.shapes = table = whole.weights.global_tensors
        self._folder = Path(config.updates.folder)
        self._snapshots = Path(config.updates.snapshot_folder or self._folder / "snapshots")
        label, dtype = config.updates.first_label, next(iter(table.values())).dtype
        shapes = sorted((name, *tensor.shape) for name, tensor in table.items())
        start = config.model.folder, shapes, config.dummy_weights, dtype, label
        origin = hashlib.sha256(str(start).encode()).hexdigest()[:16]
        self.first = self.active = Version(
            f"wv_{origin}", label, origin, "start", time.time(), recipe=[]
        )
        self.changed_at = 0.0
        self.warning: str | None = None
        self.unfinished = self._folder / f"{origin}.unfinished"
        self.files = VersionFiles(self._folder, origin)
        self._sums: dict[str, int] = {}

    @property
    def fingerprint(self) -> str:
        """Equal for equal weights, in any process."""
        if self._config.dummy_weights and self.active.id == self.first.id:
            return "dummy"
        return self.active.checksum or checksum(self.sums({}))

    def restore(self) -> None:
        """At the start, over the first weights, to which it falls back."""
        for litter in self._folder.glob("incoming-*"):
            litter.unlink(missing_ok=True)
        change = None if self._config.dummy_weights else self._identify_first()
        if change:
            log.warning("WEIGHTS CHANGED: %s", change)
        if not self.files.latest_file.exists():
            self.warning = change
            return
        label, is_touched = "unknown", False
        try:
            version = self.files.read_latest()
            label = version.label
            if version.id == self.first.id:
                return
            is_touched = bool(version.recipe)
            for name, tensor in self.read(version, with_first=False):
                self.whole.assign(name, tensor)
            if checksum(self.whole.sums()) != version.checksum:
                raise RefusedError("its files have changed")
            self.active, self.changed_at = version, self.files.latest_file.stat().st_mtime
            log.info("Serving the weight version %r", label)
        except (RefusedError, OSError, ValueError, KeyError, RuntimeError) as error:
            for name, tensor in self.read(self.first) if is_touched else ():
                self.whole.assign(name, tensor)
            self.warning = (
                f"the weight version {label!r} was active, and cannot be restored "
                f"({first_line(error)}): serving {self.first.label!r}, the first weights"
            )
            log.error("WEIGHTS LOST: %s", self.warning)

    def read(self, version: Version, with_first: bool = True) -> Tensors:
        if version.recipe is None:
            raise RefusedError("it came over the network, and --weight-snapshots kept no copy")
        if version.origin != self.first.origin:
            raise RefusedError("it belongs to a start with another model or dtype")
        seen: set[str] = set()

        def is_wanted(name: str) -> bool:
            return not seen.issuperset(self.weights.table_names(name))

        for layer in [*version.recipe, None] if with_first else version.recipe:
            if len(seen) == len(self.shapes):
                return
            for name, tensor in (
                self._first_tensors(is_wanted) if layer is None else read_files(layer, is_wanted)
            ):
                for called, part in self.weights.table_tensors(name, tensor):
                    if (own := self.weights.tied_names.get(called, called)) not in seen:
                        seen.add(own)
                        yield own, part

    def sums(self, staged: Mapping[str, Staged]) -> dict[str, int]:
        """Of each tensor, as it would be after a commit."""
        if not self._sums:
            self._sums = self.whole.sums()
            if self.active is self.first:
                self.first = self.active = replace(self.first, checksum=checksum(self._sums))
        return self._sums | {name: tensor.checksum for name, tensor in staged.items()}

    def draft(
        self,
        label: str | None,
        source: str,
        layers: list[list[str]] | None,
        staged: Mapping[str, Staged],
        nonce: str,
    ) -> Version:
        """`layers` are the files that `staged` came from, newest first, if all of it did."""
        total, under = checksum(self.sums(staged)), self.active.recipe
        under = [] if len(staged) == len(self.shapes) else under
        recipe = None if layers is None or under is None else layers + under
        recipe = None if recipe and len(recipe) > _MAX_LAYERS else recipe
        if recipe is None and self._config.updates.snapshots:
            home = self._snapshots / f"{self.first.origin}-{total}"
            recipe = [
                write_snapshot(home, self.shapes, lambda name: self.whole.value(name, staged))
            ]
        label = label or f"update-{total[:8]}"
        number = f"wv_{nonce or secrets.token_hex(8)}"
        return Version(number, label, self.first.origin, source, time.time(), total, recipe)

    def commit(
        self, version: Version, staged: Mapping[str, Staged], stagings: list[Staging]
    ) -> None:
        self.whole.commit(staged, stagings)
        self._sums = self.sums(staged)
        self.active, self.warning, self.changed_at = version, None, time.time()

    def prune(self) -> None:
        """With snapshots off, those of an earlier start are left alone."""
        if kept := self._config.updates.snapshots:
            in_use = {Path(layer[0]).parent for layer in self.active.recipe or ()}
            ages = {}
            for home in self._snapshots.glob("[!.]*"):  # A fleet's other models keep theirs here.
                if home.name.rpartition("-")[0] in ("", self.first.origin):
                    with suppress(FileNotFoundError):
                        ages[home] = -home.stat().st_mtime
            homes = sorted(ages, key=ages.__getitem__)
            for home in set(homes[kept:]) - in_use:
                shutil.rmtree(home, ignore_errors=True)

    def _identify_first(self) -> str | None:
        """Other weights in the same files are another version. Returns the warning of that."""
        first, folder = self.first, Path(self._config.model.folder)
        found = sight(self._folder / f"{first.origin}.first", find_shards(folder), self.whole.sums)
        number = hashlib.sha256(f"{first.origin} {found.current}".encode()).hexdigest()[:16]
        is_same = found.current == found.original
        label = first.label if is_same else f"{first.label}-{found.current[:8]}"
        self.first = self.active = replace(
            first, id=f"wv_{number}", label=label, checksum=found.current
        )
        if is_same:
            return None
        return f"the files in {folder} no longer hold {first.label!r}: their weights are {label!r}"

    def _first_tensors(self, is_wanted: Callable[[str], bool]) -> Tensors:
        if self._config.dummy_weights:
            yield from dummy_tensors(self.weights)
            return
        try:
            shards = find_shards(Path(self._config.model.folder))
            yield from self.weights.reread() or read_files(map(str, shards), is_wanted)
        except StartError:
            raise RefusedError("the files that the appliance started with have gone") from None
