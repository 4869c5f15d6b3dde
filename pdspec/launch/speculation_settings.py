"""From the --speculative flags to a drafter's config."""

import dataclasses
from argparse import Namespace

from pdspec.core.config import (
    MASK_BITS,
    MTP,
    BatchTable,
    DraftConfig,
    ModelSource,
    NgramConfig,
    SpeculationConfig,
    TreeShape,
)
from pdspec.core.errors import ConfigError
from pdspec.launch.flag_groups import DRAFT_ALGORITHMS, quantization_of


def speculation_config(args: Namespace, target: ModelSource) -> SpeculationConfig:
    names = _algorithms(args)
    if names == ["NONE"]:
        return SpeculationConfig()
    models = [name for name in names if name != "NGRAM"]
    if len(models) > 1 or not set(models) <= set(DRAFT_ALGORITHMS):
        raise ConfigError(
            f"--speculative-algorithm {args.speculative_algorithm} is not supported; use NONE, NGRAM, one of "
            f"{', '.join(DRAFT_ALGORITHMS)}, or one of those with NGRAM, as in MTP,NGRAM"
        )
    draft = None
    if models or not names:
        draft = _draft(args, target, models[0] if models else None)
    ngram = _ngram(args) if "NGRAM" in names else None
    default_draft = None
    if ngram and not draft and not args.speculative_algorithm:
        default_draft = _default_draft(args, target, ngram)
    return SpeculationConfig(draft, ngram, args.speculative_adaptive, default_draft)


def _algorithms(args: Namespace) -> list[str]:
    """Empty if the draft's checkpoint is to say what it is."""
    has_path = bool(args.speculative_draft_model_path)
    if args.speculative_algorithm:
        names = [name.strip() for name in args.speculative_algorithm.split(",")]
        sglang_names = ("NEXTN",) if has_path else ("NEXTN", "EAGLE")
        return [MTP if name in sglang_names else name for name in names]
    if has_path:
        return []
    if quantization_of(args.speculative_draft_model_quantization):
        return ["STANDALONE", "NGRAM"]
    return ["NGRAM"]


def _default_draft(args: Namespace, target: ModelSource, ngram: NgramConfig) -> DraftConfig | None:
    """None for a line that tunes n-grams, or whose tree only n-grams can have."""
    if ngram != NgramConfig(nodes=ngram.nodes):
        return None
    try:
        return _draft(args, target, MTP)
    except ConfigError:
        return None


def _draft(args: Namespace, target: ModelSource, algorithm: str | None) -> DraftConfig:
    if isinstance(args.speculative_num_draft_tokens, BatchTable):
        raise ConfigError("--speculative-num-draft-tokens can be set by batch size only for NGRAM alone")
    given = {
        "steps": block_steps(args, algorithm) or args.speculative_num_steps,
        "topk": args.speculative_eagle_topk,
        "nodes": args.speculative_num_draft_tokens,
    }
    steps = given["steps"] or 3
    topk = given["topk"] or 2
    return DraftConfig(
        algorithm,
        _draft_source(args, target, algorithm),
        TreeShape(steps, topk, given["nodes"] or min(1 + steps * topk, MASK_BITS)),
        args.speculative_token_map,
        unset=tuple(field for field, value in given.items() if not value),
        quantization_unset=not args.speculative_draft_model_quantization,
    )


def block_steps(args: Namespace, algorithm: str | None) -> int | None:
    """The depth that SGLang's block sizes mean. DFlash's counts the root, and DSpark's does not."""
    if args.speculative_dflash_block_size and algorithm in ("DFLASH", None):
        return int(args.speculative_dflash_block_size) - 1
    if args.speculative_dspark_block_size and algorithm in ("DSPARK", None):
        return int(args.speculative_dspark_block_size)
    return None


def _draft_source(args: Namespace, target: ModelSource, algorithm: str | None) -> ModelSource:
    """With no path, the draft is the target's MTP layer, or a quantised copy of the target."""
    quantization = quantization_of(args.speculative_draft_model_quantization)
    revision = args.speculative_draft_model_revision
    if path := args.speculative_draft_model_path:
        return ModelSource(path, revision, target.download_dir, target.dummy, quantization=quantization)
    if algorithm == MTP or (algorithm == "STANDALONE" and quantization):
        return dataclasses.replace(target, revision=revision or target.revision, quantization=quantization)
    raise ConfigError(f"--speculative-algorithm {args.speculative_algorithm} needs --speculative-draft-model-path")


def _ngram(args: Namespace) -> NgramConfig:
    def split(value: int | BatchTable | None, default: int) -> tuple[int, BatchTable]:
        if isinstance(value, BatchTable):
            return default, value
        return value or default, BatchTable()

    nodes, nodes_by_batch = split(args.speculative_num_draft_tokens, NgramConfig().nodes)
    min_window, min_window_by_batch = split(args.speculative_ngram_min_match_window_size, NgramConfig().min_window)
    depth = args.speculative_ngram_branch_length
    return NgramConfig(
        nodes=nodes,
        min_window=min_window,
        max_window=args.speculative_ngram_max_match_window_size or min(NgramConfig().max_window, depth - 1),
        min_breadth=args.speculative_ngram_min_bfs_breadth,
        max_breadth=args.speculative_ngram_max_bfs_breadth,
        match_type=args.speculative_ngram_match_type,
        depth=depth,
        capacity=args.speculative_ngram_capacity,
        nodes_by_batch=nodes_by_batch,
        min_window_by_batch=min_window_by_batch,
    )
