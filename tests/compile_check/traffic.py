"""The bytes that a compiled program's kernels pass to each other through memory."""

import collections
import math
import re

from tests.compile_check import hlo

_KERNELS = {"fusion", "custom-call", "copy", "scatter", "dot"}
_VIEWS = {"bitcast", "get-tuple-element"}


def array_bytes(kind, dims):
    return math.prod(dims) * max(int(re.sub(r"\D", "", kind) or 8) // 8, 1)


def temporary_bytes(compiled, turns):
    """Each array that one kernel leaves for others counts once for its write and once for each reader.

    A loop's body runs `turns` times. Arguments, results and what is updated in place are not temporaries.
    """
    ops = hlo.instructions(compiled)
    entry = re.search(r"^ENTRY %(\S+)", compiled.as_text(), re.MULTILINE)[1]
    updating = {op.computation for op in ops if op.opcode in ("scatter", "dynamic-update-slice")}
    readers = collections.defaultdict(list)
    for op in ops:
        for name in set(op.operands):
            readers[name].append(op)

    def called(op):
        return re.findall(
            r"%([\w.-]+)", " ".join(re.findall(r"(?:calls|body|_computations)=(\{.*?\}|\S+)", op.text))
        )

    def aliases(op):
        """Pairs of a result's and an operand's index."""
        return re.findall(r"\{(\d*)\}: \((\d+)", op.text.partition("output_to_operand_aliasing=")[2])

    def reads(op):
        """A kernel that goes on filling the array in place is no reader of it."""
        own = [
            each
            for each in readers[op.name]
            if op.name not in (each.operands[int(i)] for _, i in aliases(each))
        ]
        return sum(reads(each) if each.opcode in _VIEWS else each.opcode in _KERNELS for each in own)

    def passed_on(op):
        in_place = [result for result, _ in aliases(op)]
        if updating.intersection(called(op)) or op.opcode == "scatter" or in_place == [""]:
            return 0
        parts = [each for each in readers[op.name] if each.opcode == "get-tuple-element"]
        parts = [each for each in parts if re.search(r"index=(\d+)", each.text)[1] not in in_place]
        arrays = parts if len(op.results) > 1 else [op]
        return sum(array_bytes(*each.results[0]) * (1 + reads(each)) for each in arrays if reads(each))

    def total(computation):
        found = 0
        for op in (op for op in ops if op.computation == computation):
            if op.opcode in _KERNELS:
                found += passed_on(op)
            elif op.opcode == "conditional":
                found += max(map(total, called(op)))
            else:
                found += sum(map(total, called(op))) * (turns if op.opcode == "while" else 1)
        return found

    return total(entry)
