"""A build hook that puts the console's libraries into the package, without Node.

They are the packages that package-lock.json pins, from the registry that npm would use.
"""

import base64
import hashlib
import io
import json
import os
import tarfile
import urllib.request
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LOCK = Path(__file__).with_name("package-lock.json")
FILES = {
    "preact": {"dist/preact.mjs": "preact.js", "hooks/dist/hooks.mjs": "hooks.js"},
    "htm": {"dist/htm.mjs": "htm.js"},
    "uplot": {"dist/uPlot.esm.js": "uplot.js", "dist/uPlot.min.css": "uplot.css"},
}


def fetch(package: str) -> dict[str, bytes]:
    """Downloads an npm package, checks its hash, and returns its files by path."""
    pin = json.loads(LOCK.read_bytes())["packages"][f"node_modules/{package}"]
    registry = os.environ.get("NPM_CONFIG_REGISTRY") or "https://registry.npmjs.org"
    url = f"{registry.rstrip('/')}/{package}/-/{package}-{pin['version']}.tgz"
    with urllib.request.urlopen(url, timeout=30) as response:
        data = response.read()
    digest = base64.b64encode(hashlib.sha512(data).digest()).decode()
    if f"sha512-{digest}" != pin["integrity"]:
        raise ValueError(f"{url} is not what package-lock.json pins")
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        files = {member.name: archive.extractfile(member) for member in archive}
        return {name.removeprefix("package/"): file.read() for name, file in files.items() if file}


def install(folder: Path) -> None:
    """Writes the libraries to `folder`, unless it has those of this lock file already."""
    stamp = folder / "pins"
    wanted = hashlib.sha256(LOCK.read_bytes()).hexdigest()
    if stamp.exists() and stamp.read_text() == wanted:
        return
    folder.mkdir(exist_ok=True)
    for package, names in FILES.items():
        files = fetch(package)
        for source, name in (names | {"LICENSE": f"{package}.LICENSE"}).items():
            # A browser would need an inline script to find a bare name.
            text = files[source].replace(b'from"preact"', b'from"./preact.js"')
            (folder / name).write_bytes(text.partition(b"//# sourceMappingURL")[0])
    stamp.write_text(wanted)


class Libraries(BuildHookInterface):  # type: ignore[type-arg]
    """The hook that Hatch runs before it builds a wheel."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        try:
            install(Path(self.root, "admin/console/static/libraries"))
        except OSError as error:  # All else works without them, and the console names the cause.
            self.app.display_warning(f"The console will lack its libraries: {error}")
