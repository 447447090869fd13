"""Named arrays in one checked file, as checkpoints and exported policies are stored."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from midstride.runtime.arrays import Arrays, raw_bytes
from midstride.runtime.json_types import Parsed
from midstride.runtime.storage.files import Damaged, replacing


def write_archive(
    path: Path, details: Mapping[str, object], groups: Mapping[str, Arrays], durable: bool = True
) -> None:
    """Write an .npz file that holds `details.json`, and `GROUP/NAME.npy` for each array. Raises OSError."""
    with replacing(path, durable) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("details.json", json.dumps(details))
        for group, arrays in groups.items():
            for name, array in arrays.items():
                array = np.asarray(array, order="C")
                with archive.open(f"{group}/{name}.npy", "w", force_zip64=True) as member:
                    npy.write_array_header_1_0(member, npy.header_data_from_array_1_0(array))
                    member.write(raw_bytes(array))  # numpy's own writer would copy it first


def read_archive(path: Path) -> tuple[Parsed, dict[str, Arrays]]:
    """The details and the groups of arrays. Every member's checksum is verified. Raises Damaged."""
    groups: dict[str, Arrays] = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                with archive.open(entry) as member:
                    if entry.filename != "details.json":
                        group, name = entry.filename.removesuffix(".npy").split("/", 1)
                        groups.setdefault(group, {})[name] = npy.read_array(member, allow_pickle=False)
                    member.read()  # the checksum is compared at the end
            return json.loads(archive.read("details.json")), groups
    except Exception as error:  # a changed byte can select any of zipfile's decompressors, each with its own errors
        raise Damaged(f"{path.name} is damaged ({error})") from error
