"""The command line of `make check-cuda`."""

import argparse
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from checks import host
from checks.run import ROOT
from checks.sections import SECTIONS, Section
from checks.sections.build import is_current
from checks.supervisor import Report, run_section

_LIMIT_SECONDS = 175.0


def main(argv: Sequence[str] | None = None, sections: Sequence[Section] = SECTIONS) -> int:
    parser = _parser(sections)
    args = parser.parse_intermixed_args(argv)
    if not 0 < args.time_limit < 1e6:
        parser.error("--time-limit must be a positive number of seconds")
    names = [section.name for section in sections]
    for name in args.sections:
        if name not in names:
            parser.error(f"there is no section {name}; these are: {', '.join(names)}")

    with tempfile.TemporaryDirectory(prefix="pdspec-check-") as folder:
        try:
            chosen = _choose(sections, args.sections, args.rehearse)
            return _check(args, chosen, Path(folder))
        except (host.HostError, OSError) as error:
            print(f"check-cuda: {error}", file=sys.stderr)
            return 2


def _parser(sections: Sequence[Section]) -> argparse.ArgumentParser:
    listing = "\n".join(f"  {section.name:16} {section.about}" for section in sections)
    parser = argparse.ArgumentParser(
        prog="check-cuda",
        description="Runs the real engine on a GPU, with made-up weights and no network.",
        epilog=f"sections:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help="in order (default: all but tiles)")
    add(
        "--output",
        type=Path,
        default=ROOT / "build",
        metavar="FOLDER",
        help="for check-cuda.json (default: build)",
    )
    add("--wheels", type=Path, metavar="FOLDER", help="wheels of packages that this host lacks")
    add(
        "--time-limit",
        type=float,
        default=_LIMIT_SECONDS,
        metavar="SECONDS",
        help="for each section (default: 175)",
    )
    add("--no-skips", action="store_true", help="fail if anything is skipped")
    add("--rehearse", action="store_true", help="run on CPU, at toy sizes")
    return parser


def _choose(sections: Sequence[Section], names: list[str], rehearsal: bool) -> list[Section]:
    by_name = {section.name: section for section in sections}
    if not names:
        return [section for section in sections if section.by_default or rehearsal]
    if "build" in by_name and not is_current():
        names = ["build", *names]
    return [by_name[name] for name in dict.fromkeys(names)]


def _check(args: argparse.Namespace, sections: list[Section], scratch: Path) -> int:
    args.output.mkdir(parents=True, exist_ok=True)
    site = scratch / "site"
    if args.wheels:
        host.install_wheels(args.wheels, site)
    host.prepare_environment(site, args.rehearse, scratch)
    found = host.describe(args.rehearse)
    _introduce(found, args.rehearse)

    names = [section.name for section in sections]
    report = Report(args.output / "check-cuda.json", found, args.rehearse, names)
    report.save()
    try:
        for section in sections:
            print(f"\n== {section.name}: {section.about}", flush=True)
            result = run_section(section, scratch, args.time_limit, args.rehearse)
            report.results[section.name] = result
            report.save()
    except KeyboardInterrupt:
        print("\nInterrupted")

    title = "Summary"
    if args.rehearse:
        title += " of a rehearsal on CPU, which says nothing of a GPU"
    print(f"\n== {title}\n{report.summary()}\nWritten to {report.file}")
    return 0 if report.succeeded(allow_skips=not args.no_skips) else 1


def _introduce(found: dict[str, Any], rehearsal: bool) -> None:
    devices = ", ".join(gpu["name"] for gpu in found["gpus"])
    packages = found["packages"]
    print("A rehearsal on CPU" if rehearsal else devices, end="; ")
    versions = f"Python {found['python']}, torch {packages['torch']}, Triton {packages['triton']}"
    print(versions, flush=True)
    missing = ", ".join(name for name, version in packages.items() if not version)
    if missing:
        print(f"Not installed, so the sections that need them will skip: {missing}", flush=True)


if __name__ == "__main__":
    # SIGTERM must stop the section that is under way too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
