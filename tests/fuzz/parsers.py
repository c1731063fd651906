"""Atheris on each parser: python -m tests.fuzz.parsers [TARGET ...] [libFuzzer's -flags]"""

import logging
import os
import resource
import sys
import tempfile
from pathlib import Path

import atheris

_MEMORY = 4 << 30
_FLAGS = "-timeout=20", "-max_len=2048", "-verbosity=0", "-print_final_stats=1", "-reload=0"


def fuzz(target, seeds, flags):
    """Runs one target in a child, since libFuzzer ends its process. True if it found nothing."""
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds):
            Path(corpus, str(number)).write_bytes(seed)
        child = os.fork()
        if child == 0:
            resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY, _MEMORY))
            atheris.Setup([sys.argv[0], corpus, *_FLAGS, *flags], target)
            atheris.Fuzz()
        return os.waitpid(child, 0)[1] == 0


def main():
    with atheris.instrument_imports(include=["appliance", "admin"], enable_loader_override=False):
        from tests.fuzz.targets import TARGETS

    logging.disable()
    flags = [word for word in sys.argv[1:] if word.startswith("-")]
    failed = []
    for name in [word for word in sys.argv[1:] if word not in flags] or TARGETS:
        print(f"Fuzzing {name}", flush=True)
        kept = f"-artifact_prefix={tempfile.gettempdir()}/fuzz-{name}-"
        if not fuzz(*TARGETS[name], [kept, *flags]):
            failed.append(name)
    sys.exit(f"Faults in: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
