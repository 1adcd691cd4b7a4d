"""Feeds the script and trace readers damaged copies of tests/samples/.

    python -m tests.support.fuzz_readers script --seeds 0:100000      # or trace, or json

Only a `LooptirError` may come out, nothing may hang, and nothing in the text may run. A script that
loads must print and read back. So must one in four of the traces that load, which then
replay or are refused.
"""

import argparse
import builtins
import contextlib
import functools
import json
import random
import re
import signal
import sys
import traceback
import warnings
from collections import Counter
from pathlib import Path

import looptir as lt

SAMPLES = Path(__file__).parents[1] / "samples"
PATIENCE = 5  # CPU seconds, for an input that should take a millisecond
TOKEN = re.compile(r"\w+|\s+|.", re.DOTALL)
# A string, a number or a name, where any other value would still be valid syntax.
ATOM = re.compile(r'"\w*"|(?<![.\w"])(?!(?:for|in|if|else|with|def|class|lambda)\b)\w+\b(?![(.=])')
CALLS = [
    *("canary()", "eval('canary()')", "exec('canary()')", "(lambda: canary())()", "f'{canary()}'"),
    *("__import__('builtins').canary()", "T.max.__globals__['__builtins__']['canary']()"),
]
VALUES = [
    *("0", "1", "-1", "3", "2**31", "2**63", "1 << 64", "9" * 30, "0.5", "1e999", "1j", "07"),
    *("None", "True", "...", "''", "b'x'", "'\\ud800'", "'\\0'", "'int8'", "'handle'", "'warp'"),
    *("()", "[]", "{}", "[[]]", "(1, (2,))", "[None, 2]", "{1: 2}", "*[1, 2]", "**{}", "0:4"),
    *("T", "T.int32", "T.int32()", "T.handle", "T.grid()", "T.block", "T.Buffer(())", "range(3)"),
    *("float('nan')", "T.float16(1)", "T.swizzle(64)", "T.fragment([(32, -1, 1)], [])", "1 // 0"),
    *("lambda: 0", "lambda i: i", "lambda i, j: (j, i ^ j)", "T.min(i, 1.5)", "().__class__"),
    *CALLS,
]
SIGNS = [*"()[]{},:;=.*@#\\'\"\t\r\n\0\f\ufeff\ud800é٣²", "    ", "'''", " if ", " for ", " not "]
OPERATORS = ["+", "-", "*", "/", "//", "%", "**", "<<", "<", " and ", " in ", ","]
METHODS = [name for name in dir(lt.Schedule) if not name.startswith("__")]
JSON_VALUES = [None, True, 0, -1, 3, 2**70, 0.5, float("nan"), "", "C", "\ud800", [], [[]], {}]


class Fault(BaseException):
    """No `Exception`, so that the readers cannot catch it."""


def mutate_text(rng, text):
    start = rng.randrange(len(text) + 1)
    atom = rng.choice([*ATOM.finditer(text), re.match("", text)])
    match rng.randrange(10):
        case 0:
            return text[:start] + text[start + rng.choice([1, 2, 8, len(text)]) :]
        case 1:
            return text[:start] + rng.choice(SIGNS) * rng.choice([1, 1, 2, 300]) + text[start:]
        case 2:
            tokens = TOKEN.findall(text) or [""]
            tokens[rng.randrange(len(tokens))] = rng.choice(tokens)
            return "".join(tokens)
        case 3:
            lines = text.split("\n")
            line = rng.choice(lines)
            lines.insert(rng.randrange(len(lines)), rng.choice([line, line[4:], f"    {line}"]))
            if rng.random() < 0.5:
                lines.pop(rng.randrange(len(lines)))
            return "\n".join(lines)
        case 4:
            new = atom[0] + rng.choice(OPERATORS) + rng.choice(VALUES)
        case 5:
            new = rng.choice(ATOM.findall(text) or [""])
        case 6:
            atom = rng.choice(list(re.finditer(r"\b(T|sch)\.\w+", text)) or [atom])
            owner, names = ("T", lt.script.tir.__all__) if "T." in atom[0] else ("sch", METHODS)
            new = f"{owner}.{rng.choice(names)}"
        case _:
            new = rng.choice(VALUES)
    return text[: atom.start()] + new + text[atom.end() :]


def mutate_json(rng, text):
    """Mostly keeps the text valid JSON, or the fuzzer would test only `json.loads`."""
    try:
        root = [json.loads(text)]
    except (ValueError, RecursionError):
        return text
    if rng.random() < 0.15:
        return mutate_text(rng, text)
    places, holders = [], [root]
    for holder in holders:
        keys = list(holder) if isinstance(holder, dict) else range(len(holder))
        places += [(holder, key) for key in keys]
        holders += [holder[key] for key in keys if isinstance(holder[key], dict | list)]
    (holder, key), (other, other_key) = rng.choices(places, k=2)
    match rng.randrange(5):
        case 0 if holder is not root:
            del holder[key]
        case 1:
            holder[key] = json.loads(json.dumps(other[other_key]))
        case 2:
            holder[key] = {"python": rng.choice(VALUES)}
        case 3 if isinstance(holder[key], str):
            holder[key] = mutate_text(rng, holder[key])
        case _:
            holder[key] = rng.choice(JSON_VALUES)
    return json.dumps(root[0])


@functools.cache
def sample(name):
    return (SAMPLES / name).read_text("utf-8")


@functools.cache
def matmul():
    return lt.script.from_source(sample("matmul.txt"))


def some_script(rng):
    return sample(rng.choice(["matmul.txt", "macros.txt", "symbolic.txt", "layouts.txt"]))


def some_trace(rng):
    """The first two steps name the handles. Only one follows, which keeps each input quick."""
    lines = sample("trace_v1.txt").splitlines()
    start = lines.index("def apply_trace(sch):")
    header = rng.choice([lines[:start], lines[:1], []])
    return "\n".join([*header, *lines[start : start + 3], rng.choice(standalone_steps())])


def some_json(rng):
    return json.dumps(_as_json(some_trace(rng)))


@functools.cache
def _as_json(text):
    return lt.Trace.from_python(text).as_json()


@functools.cache
def standalone_steps():
    """The sample's steps, rewritten to use only the first handles."""
    lines = [line for line in sample("trace_v1.txt").splitlines() if "sch." in line][2:]
    handles = {"b": "b0", "l": "l2", "v": "2"}
    calls = (line[line.index("sch.") :] for line in lines)
    return [re.sub(r"\b([blv])\d+", lambda m: handles[m[1]], f"    {call}") for call in calls]


def check_script(text):
    func = lt.script.from_source(text)
    try:
        lt.ir.assert_structural_equal(lt.script.from_source(func.script()), func)
    except (lt.LooptirError, ValueError) as error:
        raise Fault(f"it does not read back: {error}") from None


def check_trace(read, text):
    trace = read(text)
    if len(text) % 4:  # The rest takes several times as long as reading.
        return
    try:
        assert str(lt.Trace.from_python(str(trace))) == str(trace)
    except lt.LooptirError as error:
        raise Fault(f"it does not read back: {error}") from None
    with contextlib.suppress(lt.ScheduleError):
        trace.apply_to_schedule(lt.Schedule(matmul(), seed=0, error_render_level="none"))


READERS = {
    "script": (some_script, mutate_text, check_script),
    "trace": (some_trace, mutate_text, functools.partial(check_trace, lt.Trace.from_python)),
    "json": (some_json, mutate_json, functools.partial(check_trace, lt.Trace.from_json)),
}


def damaged(reader, seed):
    rng = random.Random(f"{reader} {seed}")
    draw, mutate, _ = READERS[reader]
    text = draw(rng)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        text = mutate(rng, text)
    return text


@contextlib.contextmanager
def watched():
    """Inside, running one of `CALLS` and taking too long are both a `Fault`."""

    def fail(why, *_):
        raise Fault(why)

    builtins.canary = functools.partial(fail, "the text was executed")
    before = signal.signal(signal.SIGPROF, functools.partial(fail, "it hangs"))
    signal.setitimer(signal.ITIMER_PROF, PATIENCE)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
        del builtins.canary


def fuzz(reader, seeds):
    """How many inputs were accepted and refused, and an account of each fault by its seed."""
    counts, faults = Counter(), {}
    *_, check = READERS[reader]
    for seed in seeds:
        text = damaged(reader, seed)
        try:
            with watched():
                check(text)
            counts["accepted"] += 1
        except lt.LooptirError:
            counts["refused"] += 1
        except (Exception, Fault):
            faults[seed] = f"{text}\n{traceback.format_exc(-3)}"
    return counts, faults


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("reader", choices=READERS)
    parser.add_argument("--seeds", default="0:100000", metavar="START:STOP")
    options = parser.parse_args()
    counts, faults = fuzz(options.reader, range(*map(int, options.seeds.split(":"))))
    for seed, account in faults.items():
        print(f"--- seed {seed}\n{account}".encode(errors="backslashreplace").decode())
    print(f"{options.reader}: {dict(counts)}, {len(faults)} faults")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
