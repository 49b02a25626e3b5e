"""A pruning experiment's files. Each has a subfolder, and the latest is also copied to the top of the sweep."""

from sweeps.results.records import ExperimentRecord
from sweeps.results.writer import ResultsWriter
from trainables.csv_text import rows_csv

COLUMNS = [
    "trial",
    "schedule",
    "control",
    "seed",
    "level",
    "sparsity",
    "score",
    "nonzeros",
    "bytes",
    "latency_ms",
    "state",
]


def write_experiment(writer: ResultsWriter, record: ExperimentRecord) -> None:
    folder = writer.folder / "pruning" / record["name"]
    table = rows_csv(
        COLUMNS, ([row.get(column) for column in COLUMNS] for row in record["rows"] if row["state"] != "running")
    )
    for place in (folder, writer.folder.root):
        (place / "pruning.csv").write(table, durable=False)
    writer.save(f"pruning/{record['name']}", lambda: (folder / "experiment.json").write_json(record))


def publish_experiment(writer: ResultsWriter, record: ExperimentRecord) -> None:
    """Draw the finished experiment, and put its choice into the summary."""
    from sweeps.results.pruning_plot import pruning_png

    chosen = record["chosen"]
    assert chosen is not None
    plot = pruning_png(record, writer.manifest["objective"][0])
    for place in (writer.folder / "pruning" / record["name"], writer.folder.root):
        (place / "pruning.png").write(plot, durable=False)
    writer.summary["pruning"] = shown = chosen | {"name": record["name"]}
    del shown["layers"]
