"""`pdspec train-draft`."""

import dataclasses
import signal
import sys
from argparse import Namespace
from pathlib import Path

from pdspec.core.config import SpeculationConfig
from pdspec.core.worker import COLOCATED
from pdspec.launch.serve import preflight
from pdspec.launch.settings import engine_config, note_sglang_flags
from pdspec.training.pipeline import TrainingJob, train_draft


def run(args: Namespace, argv: list[str]) -> None:
    note_sglang_flags(args)
    config = dataclasses.replace(engine_config(args, COLOCATED), speculation=SpeculationConfig())
    job = TrainingJob(
        data=Path(args.data),
        output=Path(args.output),
        samples=args.samples,
        max_new_tokens=args.max_new_tokens,
        temperature=args.temperature,
        vocab_size=args.draft_vocab_size,
        epochs=args.epochs,
        learning_rate=args.learning_rate,
        batch_tokens=args.batch_tokens,
        unroll=args.unroll,
        keep_answers=args.keep_answers,
        algorithm=args.algorithm,
        layers=args.draft_layers,
    )
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        train_draft(job, config, preflight(config))
    except KeyboardInterrupt:
        print("\nInterrupted. Run the same command again to resume.", file=sys.stderr)
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)
