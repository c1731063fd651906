"""What a release stored, kept so that it opens in any folder of any machine.

A release's folder has its model, and for each kind of database a data folder, a dump, and
`written.json`, which has the secrets and what the release answered.
"""

import hashlib
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg
import torch
from safetensors.torch import load_file

RELEASES = Path(__file__).with_name("releases")
HOME = "/srv/appliance"  # Stands for the folder that holds `model` and `data`.
FLAGS = "--served-model-name", "tiny", "--weight-snapshots", 1
DUMP = "database.sql"
WRITTEN = "written.json"


def origin(home, model):
    """`Version.origin`, as stored. It hashes the model's path, so it moves with the folder.

    This is a copy on purpose: a release that hashes otherwise would lose every active version.
    """
    shapes = sorted((name, *tensor.shape) for name, tensor in load_file(model).items())
    start = f"{home}/model", shapes, False, torch.float32, "default"
    return hashlib.sha256(str(start).encode()).hexdigest()[:16]


def first_id(origin, checksum):
    return "wv_" + hashlib.sha256(f"{origin} {checksum}".encode()).hexdigest()[:16]


def move(folder, model, old_home, new_home, more=()):
    """Rewrites the names and the text of the files in `folder` that depend on where it lies."""
    old, new = (origin(home, model / "model.safetensors") for home in (old_home, new_home))
    checksum = json.loads((folder / f"data/weights/{old}.first").read_text())["current"]
    ids = first_id(old, checksum), first_id(new, checksum)
    for path in sorted(folder.rglob("*"), reverse=True):
        if path.suffix in (".sql", ".json"):
            text = path.read_text()
            for before, after in (str(old_home), str(new_home)), (old, new), ids, *more:
                text = text.replace(before, after)
            path.write_text(text)
        path.rename(path.with_name(path.name.replace(old, new)))


def unpack(stored, home, database_url=None):
    """Sets a release's stored data up in `home`, and returns its `written.json`."""
    shutil.copytree(stored, home)
    move(home, stored.parent / "model", HOME, home)
    shutil.copytree(stored.parent / "model", home / "model")
    if database_url:
        with psycopg.connect(database_url) as connection:
            connection.execute((home / DUMP).read_text())
    else:
        with closing(sqlite3.connect(home / "data/appliance.db")) as connection:
            connection.executescript((home / DUMP).read_text())
    return json.loads((home / WRITTEN).read_text())
