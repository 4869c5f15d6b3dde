"""`--dry-run`: all that a launch line would be refused for, rather than only the first thing.

It opens no device, and downloads only the configs that --device-memory needs. A line is often checked on one machine
and run on another, so what only this machine lacks, such as a GPU or a token in the environment, is a warning.
"""

import dataclasses
import os
import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pdspec.core import tracing
from pdspec.core.config import DraftConfig, EngineConfig, ModelSource, SpeculationConfig
from pdspec.core.errors import ConfigError
from pdspec.core.worker import DECODE
from pdspec.launch import settings
from pdspec.launch.exposure import warn_of_shared_key
from pdspec.launch.flag_groups import PLANNED_PROMPT
from pdspec.launch.machine import visible_gpus
from pdspec.launch.parser import Parser, by_flag, split_flag
from pdspec.loader import hub
from pdspec.loader.tokenizer import check_text_files, read_template
from pdspec.transfer.select import choose_backend


class _Findings:
    def __init__(self, refusals: list[str]) -> None:
        self.refusals = refusals
        self.warnings: list[str] = []

    @contextmanager
    def check(self, certain: bool = True) -> Iterator[None]:
        """Notes what the block refuses: as a warning, unless it is `certain` to fail where the line is run."""
        try:
            yield
        except ConfigError as error:
            found = self.refusals if certain else self.warnings
            if str(error) not in found:
                found.append(str(error))


def dry_run(parser: Parser, argv: list[str], problems: list[str]) -> int:
    """`problems` are those found already, in a --config file."""
    findings = _Findings(problems)
    args = _parse_each(parser, argv, findings)
    if hasattr(args, "host"):
        _check_server(args, findings)
    if hasattr(args, "worker_urls"):
        _check_members(args, findings)
    if getattr(args, "model_path", None):
        with findings.check():
            _check_worker(args, findings)
    else:
        settings.note_sglang_flags(args)
    if data := getattr(args, "data", None):
        with findings.check(_is_specific(data)):
            if not Path(data).exists():
                raise ConfigError(f"--data {data} does not exist")

    for warning in findings.warnings:
        print(f"warning: on this machine, {warning}")
    for refusal in findings.refusals:
        print(f"refused: {refusal}")
    if findings.refusals:
        return 2
    print("Every flag is accepted.")
    return 0


def _parse_each(parser: Parser, argv: list[str], findings: _Findings) -> Namespace:
    """The flags that pass alone."""
    required = [action for action in parser._actions if action.required]
    for action in required:
        action.required = False
    accepted: list[str] = []
    for words in by_flag(argv):
        with findings.check():
            parser.parse_args(words)
            parser.parse_args(accepted + words)  # some flags exclude each other
            accepted += words
    given = {parser.action_of(split_flag(words)[0]) for words in by_flag(argv)}
    findings.refusals += [f"{action.option_strings[0]}: is needed" for action in required if action not in given]
    args: Namespace = parser.parse_args(accepted)
    return args


def _is_specific(*values: str | None) -> bool:
    """Whether any is plainly a path or an address. A bare word may stand in for one, and earns only a warning."""
    return any(re.search(r"[/.:]", value) for value in values if value)


def _check_server(args: Namespace, findings: _Findings) -> None:
    warn_of_shared_key(args)
    with findings.check(_is_specific(args.ssl_certfile, args.ssl_keyfile, args.ssl_ca_certs)):
        settings.security_config(args)
    with findings.check():
        settings.check_auto_balance(args)
    endpoint = args.otlp_traces_endpoint
    with findings.check(not endpoint or _is_specific(endpoint)):
        if settings.traces_url(args):
            with findings.check(certain=False):
                tracing.require_exporter()


def _check_members(args: Namespace, findings: _Findings) -> None:
    from pdspec.launch import lb  # the web stack is slow to import

    with findings.check():
        members = lb.members_of(args)
        with findings.check(certain=False):
            lb.require_workers(members, settings.cluster_token(args) or settings.api_key(args))


def _check_worker(args: Namespace, findings: _Findings) -> None:
    if args.device_memory:
        if args.device == "cpu":
            raise ConfigError("--device-memory is a GPU's, but --device is cpu")
        args.device = "cuda"  # whatever this machine has
    config = settings.engine_config(args, getattr(args, "disaggregation_mode", DECODE))
    settings.note_idle_flags(args, config)
    is_on_ray = bool(getattr(args, "ray_address", None))
    if args.device_memory or (hub.is_local(config.model.path) and not is_on_ray):
        with findings.check():
            _print_plan(config, args, findings)
    elif args.prompt_tokens:
        raise ConfigError("--prompt-tokens needs the model's config; give --device-memory too, which fetches it")
    if is_on_ray:
        return  # the workers' files and devices are on other machines

    transfer = config.transfer
    has_conflict = bool(transfer.rdma_devices) and transfer.backend not in (None, "nixl")
    with findings.check(certain=has_conflict):
        choose_backend(transfer)
    device = config.device
    needed = device.first_gpu + device.local_size
    if device.kind == "cuda" and visible_gpus() < needed:
        findings.warnings.append(f"{visible_gpus()} GPUs are visible, and the line needs {needed}")
    if folder := config.tiers.folder:
        existing = next(path for path in (Path(folder), *Path(folder).parents) if os.path.lexists(path))
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            findings.warnings.append(f"--hicache-storage-dir cannot be used, as {existing} is not a writable folder")
    if config.chat_template:
        with findings.check(_is_specific(config.chat_template)):
            read_template(Path(config.chat_template))
    if not args.device_memory:
        _check_local_files(config, args, findings)


def _print_plan(config: EngineConfig, args: Namespace, findings: _Findings) -> None:
    hub.read_config(config.model)  # first, as torch is slow to import

    from pdspec.launch.plan import Plan

    ngram = config.speculation.ngram  # its trees take room in a recurrent state
    plan = Plan(dataclasses.replace(config, speculation=SpeculationConfig(ngram=ngram)), args.device_memory)
    if draft := config.speculation.draft or _default_draft(config):
        planned = _local_draft(draft)
        if args.device_memory:  # made-up weights, as none may be here yet
            planned = dataclasses.replace(draft, source=dataclasses.replace(draft.source, dummy=True), token_map=None)
        try:
            plan = Plan(dataclasses.replace(config, speculation=SpeculationConfig(planned, ngram)), args.device_memory)
        except ConfigError as error:
            planned = None
            if args.device_memory:  # otherwise the check of its files says so
                findings.warnings.append(str(error))
        if not planned:
            print("The draft model is left out of these figures.")
    for line in plan.describe(args.prompt_tokens or PLANNED_PROMPT):
        print(line)


def _default_draft(config: EngineConfig) -> DraftConfig | None:
    """The MTP layer, if no flag names a drafter, and the weights are here and have one."""
    from pdspec.loader.checkpoint import names_at_hand
    from pdspec.models.registry import build_model, parse_config
    from pdspec.runner.draft_choice import choose_default

    raw = hub.read_config(config.model)
    target = build_model(parse_config(raw))
    if not config.speculation.default_draft or not target.mtp:
        return None
    draft = choose_default(config, target, names_at_hand).speculation.draft
    if not draft and target.mtp.is_named_in(raw):
        print("These figures leave out the MTP layer that config.json names; --speculative-algorithm MTP counts it.")
    return draft


def _local_draft(draft: DraftConfig | None) -> DraftConfig | None:
    """Without whatever may be on the hub."""
    if not draft or not hub.is_local(draft.source.path):
        return None
    if draft.token_map and not draft.token_map.startswith((".", "/", "~")):
        return dataclasses.replace(draft, token_map=None)
    return draft


def _check_local_files(config: EngineConfig, args: Namespace, findings: _Findings) -> None:
    """Of the target, the draft and the tokenizer, those that are not on the hub."""
    draft = config.speculation.draft
    if draft and hub.is_local(draft.source.path):
        with findings.check():
            _check_checkpoint(draft.source)
    tokenizer = config.tokenizer or config.model
    if hub.is_local(tokenizer.path):
        with findings.check():
            check_text_files(tokenizer, None)
    if not hub.is_local(config.model.path):
        return
    with findings.check():
        _check_networks(config)
    names_parser = args.tool_call_parser or args.reasoning_parser
    if (config.chat_template or names_parser) and hub.is_local(tokenizer.path) and not findings.refusals:
        from pdspec.launch.serve import load_text
        from pdspec.text.parser_flags import with_parsers

        with findings.check(not config.chat_template or _is_specific(config.chat_template)):
            with_parsers(load_text(config), args.tool_call_parser, args.reasoning_parser)


def _check_checkpoint(source: ModelSource) -> None:
    hub.read_config(source)
    if not source.dummy:
        for path in hub.weight_files(hub.fetch_weights(source)):
            if not path.exists():
                raise ConfigError(f"{path} does not exist, though the model's index lists it")


def _check_networks(config: EngineConfig) -> None:
    """Builds them as a worker does, and reads only the headers of their weights."""
    hub.read_config(config.model)  # first, as torch is slow to import

    from pdspec.kernels.reference import ReferenceKernels
    from pdspec.loader.checkpoint import open_weights
    from pdspec.runner.sizes import Sizes
    from pdspec.runner.tower import open_tower

    given = config.speculation
    speculation = SpeculationConfig(_local_draft(given.draft), default_draft=_local_draft(given.default_draft))
    device = dataclasses.replace(config.device, ep_size=1)  # the plan has judged the layout, and this is one rank
    sizes = Sizes.read(dataclasses.replace(config, speculation=speculation, device=device), ReferenceKernels("meta"))
    _check_checkpoint(config.model)
    sizes.checked(open_weights(config.model, sizes.dtype)).forms()
    if sizes.tower:
        open_tower(sizes.tower, config, sizes.dtype)
