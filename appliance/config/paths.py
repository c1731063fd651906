"""The paths of everything that the server stores, or that its processes share."""

from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from appliance.protocol.supervisor_status import DEFAULT_MODEL


class DataFolder:
    """The paths in the data folder and the shared folder, which outlive a restart."""

    def __init__(self, root: Path | str, shared: Path | str | None = None) -> None:
        self.root = Path(root)
        self.shared = Path(shared or root)  # All appliances of a fleet see it.
        self.api_key = self.root / "api.key"
        self.admin_key = self.root / "admin.key"
        self.admin_url = self.root / "admin.url"
        self.database = self.root / "appliance.db"
        self.journal = self.root / "journal"
        self.profiles = self.root / "profiles"
        self.adapters = self.shared / "adapters"
        self.weights = self.root / "weights"
        self.files = self.shared / "files"
        self.responses = self.shared / "responses"  # Those not yet in the database.
        self.fleet_id = self.shared / "fleet.id"
        self.snapshots = self.shared / "weights" / "snapshots"
        self.downloads_id = self.root / "downloads.id"
        self.model_versions = self.weights / "added"  # A folder for each added model.
        self.cache = self.root / "cache"
        self.experts = self.root / "experts"
        self.kernels = self.root / "kernels"


def adapter_file(folder: Path | str, digest: str) -> Path:
    return Path(folder, f"{digest}.safetensors")


class Paths(Struct, frozen=True):
    """The paths of one run of the server: its data folder, and its runtime folder's files."""

    data_dir: str
    runtime_dir: str  # In shared memory, private to this run, with mode 0700.
    shared_dir: str | None = None

    @property
    def data(self) -> DataFolder:
        return DataFolder(self.data_dir, self.shared_dir)

    def of_model(self, deployment: str) -> "Paths":
        """The paths of one model's own files, such as its vocabulary and its engines' sockets."""
        if deployment == DEFAULT_MODEL:
            return self
        return replace(self, runtime_dir=f"{self.runtime_dir}/{deployment}")

    @property
    def model_configs(self) -> Path:
        return Path(self.runtime_dir, "configs")

    @property
    def start_id(self) -> str:
        """An id of this run, which no other run of any appliance has."""
        return Path(self.runtime_dir).name.rpartition("-")[2]

    @property
    def keys(self) -> Path:
        return Path(self.runtime_dir, "keys")

    @property
    def catalog(self) -> Path:
        return Path(self.runtime_dir, "catalog")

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
    def occupancy(self) -> Path:
        return Path(self.runtime_dir, "occupancy")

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
        """The socket on which admin sends a batch's requests to the first frontend."""
        return Path(self.runtime_dir, "front")

    def peer_socket(self, frontend: int) -> Path:
        """The socket on which the other processes call a frontend."""
        return Path(self.runtime_dir, f"peer-{frontend}")

    def engine_address(self, replica: int, num_restarts: int) -> str:
        """An engine's ZMQ address. A restart changes it, so that no queued message carries over."""
        return f"ipc://{self.runtime_dir}/engine-{replica}-{num_restarts}"

    def rendezvous(self, replica: int) -> str:
        """The socket at which the ranks of a replica find one another."""
        return f"{self.runtime_dir}/ranks-{replica}"
