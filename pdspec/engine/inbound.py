"""What the balancer's commands do to a reservation: its KV is read from a peer, or it is computed here after all."""

import time

from pdspec.core import messages as m
from pdspec.scheduling.scheduler import Scheduler
from pdspec.scheduling.sequence import Sequence
from pdspec.spec.proposer import Proposer
from pdspec.transfer.receiver import KvReceiver


class Inbound:
    def __init__(self, scheduler: Scheduler, receiver: KvReceiver, proposer: Proposer, vocab_size: int) -> None:
        self._scheduler = scheduler
        self._receiver = receiver
        self._proposer = proposer
        self._vocab_size = vocab_size

    def handle(self, command: m.Compute | m.Pull | m.Confirm, sequence: Sequence) -> None:
        match command:
            case m.Compute():
                self._receiver.abandon(sequence.id)
                self._scheduler.recompute(sequence)
                sequence.cached_tokens = None
                sequence.lost_tokens = 0
                sequence.arrived = time.monotonic()
            case m.Pull() if not self._receiver.complete(sequence.id):
                first_token = command.kv_transfer.first_token
                states: tuple[m.StatePages, ...] = ()
                if first_token >= 0 and sequence.admitted:
                    states = self._scheduler.kv.states_to_receive(sequence, command.kv_transfer.states)
                self._receiver.pull(sequence, command.kv_transfer, states)
                has_room = len(sequence.tokens) < sequence.request.max_len
                if has_room and 0 <= first_token < self._vocab_size:
                    sequence.tokens.append(first_token)
                    self._proposer.first_token(sequence)
            case m.Confirm() if self._receiver.complete(sequence.id):
                if self._receiver.settle(sequence.id, command.intact):
                    self._scheduler.receive(sequence)
                else:
                    self._scheduler.recompute(sequence)
