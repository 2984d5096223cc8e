"""What a compiled program does with its large arrays, read from its optimised HLO.

`memory_analysis()` is not enough: it looks perfect for a program that lays the cache out anew and back.
"""

import collections
import functools
import math
import re
from typing import NamedTuple

import jax
import numpy as np

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z0-9-]*)\(([^)]*)")
_ARRAY = re.compile(r"\b([a-z][a-z\d]*)\[([\d,]*)\]")
_HLO_TYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16", "int8": "s8"}

_PASS_ON = {
    "parameter",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "opt-barrier",
    "while",
    "conditional",
    "call",
}
_UPDATE_IN_PLACE = {"scatter", "dynamic-update-slice"}
_COLLECTIVE = re.compile(r"(all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)(-start)?")


class Instruction(NamedTuple):
    computation: str
    name: str
    opcode: str
    operands: list[str]
    results: list[tuple[str, tuple[int, ...]]]  # element type and dimensions
    text: str

    def __repr__(self):
        return f"{self.text.strip()[:160]} from {self.scope!r}"

    @property
    def scope(self):
        """The `jax.named_scope`s and functions that it came from."""
        return (re.findall(r'op_name="([^"]*)"', self.text) or [""])[0]


@functools.lru_cache(1)  # every check of a program reads them
def instructions(compiled):
    found, computation = [], ""
    for line in compiled.as_text().splitlines():
        if line.endswith("{") and (header := re.match(r"(?:ENTRY )?%(\S+) ", line)):
            computation = header[1]
        elif match := _INSTRUCTION.match(line):
            arrays = _ARRAY.findall(match[2])
            results = [(kind, tuple(int(size) for size in dims.split(",") if size)) for kind, dims in arrays]
            operands = re.findall(r"%([\w.-]+)", match[4])
            found.append(Instruction(computation, match[1], match[3], operands, results, line))
    return found


def shard_shape(struct):
    return struct.sharding.shard_shape(struct.shape) if struct.sharding else struct.shape


def bytes_per_device(tree):
    return sum(math.prod(shard_shape(leaf)) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def peak_bytes(compiled):
    memory = compiled.memory_analysis()
    arrays = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return arrays + memory.temp_size_in_bytes


def cache_copies(compiled, caches):
    """The instructions that make an array as large as a buffer of the cache, in any shape or type."""
    sizes = {math.prod(shard_shape(buffer)) for buffer in jax.tree.leaves(caches)}
    large = [op for op in instructions(compiled) if any(math.prod(dims) in sizes for _, dims in op.results)]
    assert large, "the cache is not in the program"
    updating = {op.computation for op in large if op.opcode in _UPDATE_IN_PLACE}

    def is_in_place(op):
        if op.opcode == "fusion":  # what else it does to the cache is judged by its own instructions
            return re.search(r"calls=%([\w.-]+)", op.text)[1] in updating
        if op.opcode == "custom-call":
            return "output_to_operand_aliasing" in op.text
        return op.opcode in _PASS_ON | _UPDATE_IN_PLACE

    return [op for op in large if not is_in_place(op)]


def assert_updated_in_place(compiled, caches):
    """Every buffer of `caches` is aliased to an output, and none is copied, converted or laid out anew."""
    header = compiled.as_text().partition("\n")[0]
    aliased = {int(number) for number in re.findall(r"\((\d+), \{\}, (?:may|must)-alias\)", header)}
    parameters = _ARRAY.findall(header.partition("entry_computation_layout=")[2].partition("->")[0])
    wanted = [(_HLO_TYPES[x.dtype.name], ",".join(map(str, shard_shape(x)))) for x in jax.tree.leaves(caches)]
    num_aliased = sum(parameters[number] in wanted for number in aliased)
    assert num_aliased == len(wanted), f"only {num_aliased} of the cache's {len(wanted)} buffers are aliased"
    copies = cache_copies(compiled, caches)
    assert not copies, f"the cache is copied {len(copies)} times: {copies[:3]}"


def collectives(compiled):
    return [op for op in instructions(compiled) if _COLLECTIVE.fullmatch(op.opcode)]


def gathered_weights(compiled):
    """The collectives that send something computed from the argument `params` and from no other."""
    computations, found = collections.defaultdict(list), []
    for op in instructions(compiled):
        computations[op.computation].append(op)

    def follow(computation, arguments):
        sources = {}  # of each value: "params", "other", both, or neither for a constant
        for op in computations[computation]:
            inputs = [sources[name] for name in op.operands]
            if op.opcode == "parameter" and arguments is None:
                inputs = [{"params" if op.scope.startswith("params") else "other"}]
            elif op.opcode == "parameter":
                inputs = [arguments[int(re.search(r"parameter\((\d+)", op.text)[1])]]
            elif _COLLECTIVE.fullmatch(op.opcode) and {"params"} in inputs:
                found.append(op)
            elif called := re.search(r"(?:calls|body)=%([\w.-]+)", op.text):
                follow(called[1], inputs)
            sources[op.name] = set().union(*inputs)
        return sources

    entry = re.search(r"^ENTRY %(\S+)", compiled.as_text(), re.MULTILINE)[1]
    assert {"params"} in follow(entry, None).values(), "the program has no argument called params"
    return found


def gathered_caches(compiled, caches):
    """The collectives whose result is one or more devices' part of a buffer of the cache."""
    sizes = {math.prod(shard_shape(buffer)) for buffer in jax.tree.leaves(caches)}
    return [
        op
        for op in collectives(compiled)
        if any(math.prod(dims) % size == 0 for _, dims in op.results for size in sizes)
    ]


def crosses_ranks(collective, mesh):
    """Whether devices that differ along the mesh's "data" axis exchange anything in it."""
    return any(
        len({device // mesh.shape["tensor"] for device in group}) > 1 for group in _groups(collective, mesh)
    )


def _groups(collective, mesh):
    """XLA has three spellings: lists, the rows of a transposed range, and axes of a mesh of such a range."""
    text, order = collective.text, np.arange(mesh.size)
    if listed := re.search(r"(?:replica_groups|source_target_pairs)=\{((?:\{[\d,]*\},?)*)\}", text):
        return [_numbers(group) for group in re.findall(r"\{([\d,]+)\}", listed[1])] or [order]
    if iota := re.search(r"(?:<=|device_ids=\()\[([\d,]+)\](?:T\(([\d,]+)\))?", text):
        order = order.reshape(_numbers(iota[1])).transpose(iota[2] and _numbers(iota[2]))
    elif ids := re.search(r"device_ids=\(([\d,]+)\)", text):
        order = np.array(_numbers(ids[1]))
    if rows := re.search(r"replica_groups=\[([\d,]+)\]<=", text):
        return order.reshape(_numbers(rows[1]))
    named = re.search(r"replica_groups=mesh\[(.*?)\].*? \{([\w',]*)\}", text)
    assert named, f"cannot read the groups of {text}"
    sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", named[1])}
    axes = [list(sizes).index(name) for name in re.findall(r"\w+", named[2])]
    devices = np.moveaxis(order.reshape(*sizes.values()), axes, range(len(axes)))
    return devices.reshape(math.prod(devices.shape[: len(axes)]), -1).T


def _numbers(text):
    return [int(number) for number in text.split(",")]
