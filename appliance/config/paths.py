"""Where the appliance keeps things."""

from pathlib import Path

from msgspec import Struct


class DataFolder:
    """What lasts from one start to the next."""

    def __init__(self, root: Path | str, shared: Path | str | None = None) -> None:
        self.root = Path(root)
        self.shared = Path(shared or root)  # What all appliances of a fleet see.
        self.api_key = self.root / "api.key"
        self.admin_key = self.root / "admin.key"
        self.admin_url = self.root / "admin.url"
        self.database = self.root / "appliance.db"
        self.journal = self.root / "journal"
        self.profiles = self.root / "profiles"
        self.adapters = self.shared / "adapters"
        self.weights = self.root / "weights"
        self.files = self.shared / "files"
        self.responses = self.shared / "responses"  # Those that wait for the database.
        self.fleet_id = self.shared / "fleet.id"
        self.snapshots = self.shared / "weights" / "snapshots"
        self.cache = self.root / "cache"
        self.experts = self.root / "experts"
        self.kernels = self.root / "kernels"


def adapter_file(folder: Path | str, digest: str) -> Path:
    return Path(folder, f"{digest}.safetensors")


class Paths(Struct, frozen=True):
    data_dir: str
    runtime_dir: str  # Private to one start, with mode 0700.
    shared_dir: str | None = None

    @property
    def data(self) -> DataFolder:
        return DataFolder(self.data_dir, self.shared_dir)

    @property
    def start_id(self) -> str:
        """No other start of any appliance has it."""
        return Path(self.runtime_dir).name.rpartition("-")[2]

    @property
    def keys(self) -> Path:
        return Path(self.runtime_dir, "keys")

    @property
    def adapters(self) -> Path:
        return Path(self.runtime_dir, "adapters")

    @property
    def vocabulary(self) -> Path:
        return Path(self.runtime_dir, "vocabulary")

    @property
    def quotas(self) -> Path:
        return Path(self.runtime_dir, "quotas")

    @property
    def seeds(self) -> Path:
        return Path(self.runtime_dir, "seeds")

    @property
    def holdings(self) -> Path:
        return Path(self.runtime_dir, "holdings")

    @property
    def logging(self) -> Path:
        return Path(self.runtime_dir, "logging")

    @property
    def metrics(self) -> Path:
        return Path(self.runtime_dir, "metrics")

    @property
    def admin_socket(self) -> Path:
        return Path(self.runtime_dir, "admin")

    @property
    def frontend_socket(self) -> Path:
        return Path(self.runtime_dir, "front")

    def peer_socket(self, frontend: int) -> Path:
        """Where the other fronts reach that one."""
        return Path(self.runtime_dir, f"peer-{frontend}")

    def engine_address(self, replica: int, start: int) -> str:
        """Each engine has its own, so that none gets what was queued for the one before."""
        return f"ipc://{self.runtime_dir}/engine-{replica}-{start}"

    def rendezvous(self, replica: int) -> str:
        return f"{self.runtime_dir}/ranks-{replica}"
