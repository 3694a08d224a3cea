from pathlib import Path
from typing import Annotated, cast

from typer import Argument, BadParameter, Option

from ..backends.choice import FASTEST_FIRST, BackendName, obstacle
from ..results import Settings
from . import options
from .reports import claim_reports, save_reports


def bench(
    inputs: Annotated[
        list[Path] | None,
        Argument(help="Photos to time.", show_default="the bundled ones, at 250 px"),
    ] = None,
    out: Annotated[Path | None, Option(help="A folder for bench.json and bench.png.")] = None,
    backend: Annotated[
        str | None, Option(help="As in cpu,torch.", show_default="all that can run")
    ] = None,
    batch: Annotated[
        str | None,
        Option(help="Photos in a batch, as in 8,32.", show_default="the back end's most"),
    ] = None,
    seconds: Annotated[float, Option(min=0.01, help="For each measurement.")] = 3,
    detector: options.Detector = "builtin",
    generator: options.Generator = "builtin",
    embedder: options.Embedder = "builtin",
    workers: options.Workers = None,
) -> None:
    """Time each stage and the whole job, and name the bottleneck."""
    from ..jobs.bench import measure, plot, table

    names = (
        backend.split(",") if backend else [name for name in FASTEST_FIRST if not obstacle(name)]
    )
    if not set(names) <= set(FASTEST_FIRST):
        raise BadParameter(f"give some of {', '.join(FASTEST_FIRST)}", param_hint="--backend")
    sizes = options.numbers(batch, int, 1, 256, "--batch") if batch else [None]
    claim_reports(out, "bench")
    settings, rows = Settings(detector=detector, generator=generator, embedder=embedder), []
    for name in names:
        for size in sizes:
            rows.append(
                measure(inputs or [], settings, cast(BackendName, name), size, workers, seconds)
            )
            print(table(rows[-1]), flush=True)
    save_reports(out, "bench", {"rows": rows}, plot(rows))
