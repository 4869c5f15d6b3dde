"""An EAGLE head as a draft model: it drafts from the target's own hidden states."""

import json
import logging

from pdspec.spec.block.config import is_block_draft
from pdspec.spec.drafter import DraftFiles
from pdspec.spec.drafters.eagle.config import detect_algorithm, parse_head
from pdspec.spec.drafters.eagle.heads import Eagle, Eagle3
from pdspec.spec.head_drafter import HeadDraft
from pdspec.spec.registry import register_draft
from pdspec.spec.token_map import read_token_map

log = logging.getLogger(__name__)


@register_draft
class EagleDraft(HeadDraft):
    algorithms = ("EAGLE", "EAGLE3")

    def __init__(self, files: DraftFiles, algorithm: str) -> None:
        super().__init__(files, algorithm)
        settings = files.settings
        head = parse_head(files.raw, files.names, algorithm, files.target.config)
        self.identity = (head,)
        if algorithm == "EAGLE3":
            if settings.token_map:
                log.info("No effect, as an EAGLE-3 head has its own vocabulary: --speculative-token-map")
            self.network = Eagle3(head, files.target)
        elif settings.token_map:
            token_map = read_token_map(settings.token_map, settings.source)
            self.network = Eagle(head, files.target, token_map)
            self.identity = (head, json.dumps(token_map.tolist()))
        else:
            self.network = Eagle(head, files.target, None)

        self.config = head.layer
        self.maps_tokens = head.offsets or self.network.token_ids is not None
        self.dialect = head.dialect
        self.reads = head.describe_inputs()
        self._state_needs(settings.tree, head.aux_layers)

    @classmethod
    def recognise(cls, files: DraftFiles) -> str | None:
        if is_block_draft(files.raw, files.names):  # it has an fc too
            return None
        return detect_algorithm(files.raw, files.names, files.target.config)
