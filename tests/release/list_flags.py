"""Prints each command's flags, under every name and with values that it accepts. The release's Python runs this."""

import contextlib
import io
import json
import logging

from pdspec.launch.cli import _COMMANDS, main

# What each command needs before any other flag can be accepted.
REQUIRED = {
    "up": "--model m --speculative-draft-model d",
    "serve": "--model m --speculative-draft-model d",
    "check-draft": "--model m --speculative-draft-model d",
    "train-draft": "--model m --data d --output o",
}
# A flag with no fixed choices is recorded with the first of these that it takes, and with any forms of its own.
VALUES = ["1", "8", "64", "http://127.0.0.1:1"]
FORMS = {
    "--speculative-algorithm": ["NONE", "NGRAM", "EAGLE", "eagle3", "STANDALONE", "EAGLE3,NGRAM"],
    "--speculative-num-draft-tokens": ["0-1|10,2-3|6 --speculative-algorithm NGRAM"],
    "--speculative-ngram-min-match-window-size": ["0-1|1,2-3|2"],
    "--chunked-prefill-size": ["-1"],
    "--cuda-graph-bs": ["1 2 4"],
    "--concurrency": ["1 2 4"],
    "--disaggregation-ib-device": ["mlx5_0,mlx5_1", '{"0":"mlx5_0"}'],
}
NOT_RECORDED = {"--help", "-h", "--dry-run", "--config", "--supervised-socket"}


def is_accepted(command, usage):
    line = f"{command} {REQUIRED.get(command, '')} {usage} --dry-run"
    with contextlib.redirect_stdout(io.StringIO()):
        return main(line.split()) == 0


def usages(command, flag, action):
    if action.nargs == 0:
        values = [""]
    elif action.choices:
        values = list(action.choices)
    else:
        values = [value for value in VALUES if is_accepted(command, f"{flag} {value}")][:1]
    candidates = [f"{flag} {value}".strip() for value in values + FORMS.get(flag, [])]
    accepted = [usage for usage in candidates if is_accepted(command, usage)]
    assert accepted, f"{command} takes no value of {flag}"
    return accepted


def list_flags():
    logging.disable()
    commands = {}
    for command, make_parser in _COMMANDS.items():
        flags = []
        for action in make_parser()._actions:
            for flag in action.option_strings:
                if flag not in NOT_RECORDED:
                    flags += usages(command, flag, action)
        commands[command] = {"required": REQUIRED.get(command, ""), "flags": flags}
    return commands


if __name__ == "__main__":
    print(json.dumps(list_flags()))
