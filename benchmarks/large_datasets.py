"""Creates datasets of any size from symbolic links to the demo dataset's files."""

import json
from pathlib import Path

from orchestrator.paths import DEMO_SET


def write_manifest(dataset_directory: Path, sample_count: int) -> list[dict[str, str]]:
    """Write a dataset of `sample_count` demo samples with new IDs, and return its manifest rows."""
    dataset_directory.mkdir()
    demo_rows = [json.loads(row) for row in (DEMO_SET / "manifest.jsonl").read_text().splitlines()]
    for row in demo_rows:
        (dataset_directory / row["audio"]).symlink_to(DEMO_SET / row["audio"])
    rows = [
        demo_rows[index % len(demo_rows)]
        | {"id": f"s{index}", "language": ("en", "zh")[index // len(demo_rows) % 2]}
        for index in range(sample_count)
    ]
    (dataset_directory / "manifest.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return rows
