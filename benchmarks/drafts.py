"""A draft's folder, as the benchmarks need it."""

from dataclasses import dataclass
from pathlib import Path

from pdspec.core.errors import PdspecError
from pdspec.kernels.reference import ReferenceKernels
from pdspec.launch.flags import serve_parser
from pdspec.launch.settings import engine_config
from pdspec.runner.sizes import Sizes


@dataclass(frozen=True)
class DraftFolder:
    path: Path
    algorithm: str
    depth: int  # of its default tree

    @property
    def name(self) -> str:
        return f"{self.algorithm} ({self.path.name})"

    def flags(self, fused: bool = False) -> list[str]:
        algorithm = f"{self.algorithm},NGRAM" if fused else self.algorithm
        return ["--speculative-draft-model-path", str(self.path), "--speculative-algorithm", algorithm]


def read_draft(folder: Path, model: str, flags: list[str]) -> DraftFolder:
    """As a worker with `flags` would see it, without reading any weights."""
    argv = ["--model", model, "--speculative-draft-model-path", str(folder), *flags]
    args, _ = serve_parser().parse_known_args(argv)
    try:
        sizes = Sizes.read(engine_config(args, "null"), ReferenceKernels("meta"))
    except PdspecError as error:
        raise SystemExit(f"{folder}: {error}") from None
    assert sizes.draft and sizes.tree
    return DraftFolder(folder.resolve(), sizes.draft.algorithm, sizes.tree.steps)
