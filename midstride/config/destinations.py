"""Checks the name that a user gives for a file that a command is to write."""

from pathlib import Path

from midstride.runtime.errors import BadInput

_KNOWN_FORMATS = frozenset(
    (
        *(".npz", ".npy", ".onnx", ".pt", ".pth", ".pkl", ".pickle", ".h5", ".keras", ".tflite", ".safetensors"),
        *(".mp4", ".gif", ".avi", ".mov", ".mkv", ".webm", ".png", ".jpg", ".jpeg", ".svg"),
        *(".html", ".pdf", ".md", ".txt", ".csv", ".json", ".jsonl", ".yaml", ".yml", ".toml", ".py", ".mcap"),
    )
)


def check_destination(path: Path, suffix: str, what: str) -> None:
    """Refuse a name that promises another format than `suffix`. `what` says what the file is, as a sentence."""
    if path.suffix.lower() in _KNOWN_FORMATS - {suffix}:
        raise BadInput(f"{what}, so it cannot be written as {path.name}. Name it {path.stem}{suffix}.")
