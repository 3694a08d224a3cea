import time
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from ..errors import needs
from ..frontalizer import Frontalizer
from ..results import Settings
from . import options
from .console import PLAIN_SECONDS, printable, say
from .reports import claim_reports, save_reports


def evaluate(
    protocol: Literal["lfw", "cfp", "ijba", "multipie", "london", "pointing"],
    data: Annotated[Path, Argument(help="The set's folder, in its own layout.")],
    out: Annotated[Path | None, Option(help="A folder for PROTOCOL.json and PROTOCOL.png.")] = None,
    folds: Annotated[
        str | None,
        Option(
            help="all, or numbers of folds (of people, for a gallery).",
            show_default="those held out from the built-in models",
        ),
    ] = None,
    generator: options.Generator = "builtin",
    detector: options.Detector = "builtin",
    judge: Annotated[
        str, Option(help="The recogniser that scores: any --embedder value.")
    ] = "builtin",
    judge_detector: Annotated[
        str, Option(help="What aligns faces for it: any --detector value.")
    ] = "builtin",
    pose_judge: Annotated[
        Path | None, Option(help="head-pose-adas-0001.onnx.", show_default="the built-in pose")
    ] = None,
    distractors: Annotated[
        list[Path] | None, Option(help="Another set whose frontals join the gallery.")
    ] = None,
    kid: Annotated[
        bool | None,
        Option(help="Measure KID.", show_default="if the [evaluate] extra is installed"),
    ] = None,
    backend: options.Backend = "auto",
    workers: options.Workers = None,
) -> None:
    """Score a public set's protocol, without and with frontalization."""
    from ..evaluation import observation, plans, realism, scoring
    from ..evaluation.judge import Judge

    chosen = plans.HELD_OUT[protocol]
    if folds:
        chosen = (
            None if folds == "all" else sorted(set(options.numbers(folds, int, 1, 999, "--folds")))
        )
    untouched, turned, score = plans.plan(protocol, data, chosen, distractors or [])
    claim_reports(out, protocol)
    frontalizer = Frontalizer(
        Settings("central", None, detector, generator), backend=backend, workers=workers
    )
    features = None
    if kid or (kid is None and find_spec("transformers") and find_spec("torch")):
        with needs("evaluate"):
            features = realism.Features()
    elif kid is None:
        say("KID is left out: it needs the [evaluate] extra")
    if judge == "builtin":
        say(
            "The built-in generator was trained to please this judge: see --judge",
            "yellow",
        )
    shown = time.monotonic()

    def progress(done: int, total: int) -> None:
        nonlocal shown
        if time.monotonic() - shown > PLAIN_SECONDS:
            shown = time.monotonic()
            say(f"{done:,}/{total:,}")

    turned = sorted(set(turned))
    everyone = sorted({*untouched, *turned})
    judging = Judge(judge, judge_detector, pose_judge)
    scorer = scoring.Scorer(observation.observe(everyone, frontalizer, judging, progress))
    rows = [*score(scorer), *scorer.quality(everyone, turned, features)]
    print(printable(scoring.table(rows)))
    about = {
        "protocol": protocol,
        "folds": list(chosen) if chosen else "all",
        "backend": frontalizer.backend,
    }
    about |= {
        "generator": generator,
        "detector": detector,
        "judge": judge,
        "judge_detector": judge_detector,
    }
    about |= {"pose_judge": str(pose_judge or "builtin")}
    save_reports(
        out, protocol, about | {"rows": [row._asdict() for row in rows]}, scorer.sheet(turned)
    )
