"""The cache of decoded examples and their statistics, shared by all ranks and loader workers of a node.

The shared memory is an anonymous file, so the system frees it when its last process ends, even after a crash, and the
size of /dev/shm does not limit it.
"""

import copy
import fcntl
import io
import logging
import mmap
import os
import pickle
import secrets
import struct
import tempfile
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, NamedTuple

import cloudpickle
import numpy as np

from cpn.config.settings import Config
from cpn.data.records import Example, MeasuredStack, PlaneRecord, Record, UserRecord, compute_array_checksum
from cpn.distributed.communicator import Communicator
from cpn.distributed.resources import get_available_memory

log = logging.getLogger(__name__)
_INT64 = struct.Struct("q")
#: The file starts with a random token, the end offset of the data, and each slot's entry offset or 0.
_TOKEN_BYTES = 16
_END_OFFSET, _SLOTS_OFFSET = _TOKEN_BYTES, _TOKEN_BYTES + _INT64.size
_ALIGNMENT = 64

#: Entries of up to this many bytes may use the last part of the budget. They belong to stacks and to large images that
#: are read by window, whose statistics cost far more to recompute than a small image does to decode.
_SMALL_ENTRY_BYTES, _RESERVED_FRACTION = 2**16, 0.02
#: Each process keeps this many entries unpickled. Their arrays stay in the shared memory.
_MAX_RESTORED_ENTRIES = 256
#: The number of values of a user's array that are sampled to detect in-place changes.
_PROBE_SIZE = 2**14


class _MemoryAddress(NamedTuple):
    """The path and token by which another process of the node opens the file."""

    path: str
    token: bytes


def _align_size(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _create_anonymous_file() -> BinaryIO:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("cpn-cache"), "rb+", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def _attach_memory(address: _MemoryAddress) -> BinaryIO | None:
    """Open another process's memory.

    Return None if the processes cannot access each other, as in separate containers or without /proc.
    """
    with suppress(OSError):
        if os.path.isfile(address.path):
            with open(address.path, "rb") as file:
                if file.read(_TOKEN_BYTES) == address.token:
                    return open(address.path, "rb+", buffering=0)
    return None


class NodeMemory:
    """Holds `slot_count` entries, each a list of byte strings that is written once and never moves.

    Nothing is evicted: an epoch visits every image equally often, so eviction would not raise the hit rate.
    """

    def __init__(self, slot_count: int, budget: int, address: _MemoryAddress | None = None) -> None:
        """Attach to the memory at `address` if it is accessible, or else create a new one."""
        self.slot_count, self.budget = slot_count, budget
        self._start = _align_size(_SLOTS_OFFSET + slot_count * _INT64.size)
        attached_file = None if address is None else _attach_memory(address)
        self.is_attached = attached_file is not None
        self._file = attached_file or _create_anonymous_file()
        weakref.finalize(self, self._file.close)
        if not self.is_attached:
            self._file.write(secrets.token_bytes(_TOKEN_BYTES) + _INT64.pack(self._start))
            self._file.truncate(self._start)
        self._view = memoryview(b"")

    @property
    def address(self) -> _MemoryAddress:
        descriptor = self._file.fileno()
        return _MemoryAddress(f"/proc/{os.getpid()}/fd/{descriptor}", os.pread(descriptor, _TOKEN_BYTES, 0))

    def __reduce__(self) -> tuple[Any, ...]:
        return NodeMemory, (self.slot_count, self.budget, self.address)

    @contextmanager
    def _lock_file(self, lock_type: int) -> Iterator[None]:
        """Lock the file within the block. The system releases the lock of a killed process."""
        fcntl.lockf(self._file, lock_type)
        try:
            yield
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN)

    def _read_int(self, offset: int) -> int:
        return _INT64.unpack(os.pread(self._file.fileno(), _INT64.size, offset))[0]

    def _write_at(self, offset: int, content: bytes | memoryview) -> None:
        """Write with a system call. Through the mapping, a lack of memory would be a signal and not an error."""
        remaining = memoryview(content)
        while remaining:
            written = os.pwrite(self._file.fileno(), remaining, offset)
            offset, remaining = offset + written, remaining[written:]

    @property
    def used_bytes(self) -> int:
        return self._read_int(_END_OFFSET) - self._start

    def get(self, slot: int) -> list[memoryview] | None:
        """Return read-only views of the entry in `slot`, without a copy, or None if it is empty."""
        with self._lock_file(fcntl.LOCK_SH):
            offset, end = self._read_int(_SLOTS_OFFSET + slot * _INT64.size), self._read_int(_END_OFFSET)
        if not offset:
            return None
        if end > len(self._view):
            self._view = memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))
        count = self._read_int(offset)
        lengths = struct.unpack_from(f"{count}q", self._view, offset + _INT64.size)
        parts, offset = [], offset + _align_size((1 + count) * _INT64.size)
        for length in lengths:
            parts.append(self._view[offset : offset + length])
            offset += _align_size(length)
        return parts

    def put(self, slot: int, parts: Sequence[bytes | memoryview], limit: int) -> None:
        """Store an entry, unless the slot has one or more than `limit` bytes would then be used."""
        parts = [struct.pack(f"{1 + len(parts)}q", len(parts), *map(len, parts)), *parts]
        size, pointer = sum(_align_size(len(part)) for part in parts), _SLOTS_OFFSET + slot * _INT64.size
        with self._lock_file(fcntl.LOCK_EX), suppress(OSError):  # an entry that does not fit is decoded again
            if self._read_int(pointer) or self.used_bytes + size > limit:
                return
            offset = start = self._read_int(_END_OFFSET)
            if start + size > os.fstat(self._file.fileno()).st_size:
                # In doubling steps, so that readers seldom map it again. Only written pages use memory.
                self._file.truncate(2 * (start + size))
            for part in parts:
                self._write_at(offset, part)
                offset += _align_size(len(part))
            self._write_at(_END_OFFSET, _INT64.pack(offset))
            self._write_at(pointer, _INT64.pack(start))


def create_node_memory(communicator: Communicator, slot_count: int, budget: int) -> NodeMemory:
    """Create one memory per node. This is a collective operation.

    Ranks that cannot access each other's memory divide `budget`.
    """
    local_memory = NodeMemory(slot_count, budget)
    address = communicator.all_gather(local_memory.address)[communicator.node_ranks[0]]
    memory = local_memory if communicator.local_rank == 0 else NodeMemory(slot_count, budget, address)
    is_attached = communicator.all_gather(memory is local_memory or memory.is_attached)
    if all(is_attached[rank] for rank in communicator.node_ranks):
        return memory
    log.warning("The ranks of a node cannot access each other's memory, so each has a separate image cache.")
    return NodeMemory(slot_count, budget // len(communicator.node_ranks))


class _EntryPickler(cloudpickle.Pickler):
    """Pickles the objects in `external` as their indices, and collects array buffers without copying them."""

    def __init__(self, file: io.BytesIO, external: Sequence[object]) -> None:
        self.arrays: list[pickle.PickleBuffer] = []
        self._indices = {id(item): index for index, item in enumerate(external)}
        super().__init__(file, protocol=5, buffer_callback=self.arrays.append)

    def persistent_id(self, item: object) -> int | None:
        return self._indices.get(id(item))


class _EntryUnpickler(pickle.Unpickler):
    """Reads the output of `_EntryPickler`. This is safe, as only this job's processes can write to the memory."""

    def __init__(self, parts: list[memoryview], external: Sequence[object]) -> None:
        structure, *arrays = parts
        super().__init__(io.BytesIO(structure), buffers=arrays)
        self._external = external

    def persistent_load(self, index: int) -> object:
        return self._external[index]


class _ChecksumCache:
    """Caches the checksums of the user's arrays, so that a large one is not read in full each time it is returned."""

    def __init__(self) -> None:
        #: By index in the data set: the object that owns the memory, the identity of the view, and the checksum.
        self._cached: dict[object, tuple[weakref.ref[Any], object, str]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _ChecksumCache, ()

    def get_checksum(self, key: object, source: Any, array: np.ndarray) -> str:
        """Return the checksum of `source`, whose NumPy form is `array`."""
        owner = source.base if isinstance(source, np.ndarray) and isinstance(source.base, np.ndarray) else source
        if array.size <= _PROBE_SIZE or not type(owner).__weakrefoffset__:
            return compute_array_checksum(array)
        view = array.__array_interface__, compute_array_checksum(array.flat[:: array.size // _PROBE_SIZE | 1])
        cached = self._cached.get(key)
        if cached is None or cached[0]() is not owner or cached[1] != view:
            cached = self._cached[key] = weakref.ref(owner), view, compute_array_checksum(array)
        return cached[2]


class _NewItem(NamedTuple):
    """An item of the user's data set that was opened and is not stored yet."""

    example: Example
    arrays: list[np.ndarray]
    checksums: list[str]


def _copy_without_config(example: Example) -> Example:
    stripped = copy.copy(example)
    del stripped.config
    return stripped


class ExampleCache:
    """Opens records. All processes of a node share the decoded examples without copying them.

    An item of a user's data set is requested on every access. Its entry is valid while the content of its arrays is
    unchanged.
    """

    def __init__(
        self,
        config: Config,
        records: Sequence[Record],
        communicator: Communicator | None = None,
        class_names: Sequence[str] = (),
    ) -> None:
        """Allocate the shared memory. With `communicator`, this is a collective operation."""
        self.config, self.class_names = config, class_names
        stacks = [record.parent_record for record in records if isinstance(record, PlaneRecord)]
        self._slots = {record: slot for slot, record in enumerate(dict.fromkeys([*records, *stacks]))}
        budget = get_available_memory() // 4 if config.cache_gb is None else int(config.cache_gb * 2**30)
        self.memory = create_node_memory(communicator or Communicator(), len(self._slots), budget)
        self._restored: OrderedDict[Record, Any] = OrderedDict()
        self._checksums = _ChecksumCache()
        self._new_item: _NewItem | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_restored": OrderedDict(), "_new_item": None}

    def _get_stack_readers(self, record: Record) -> Sequence[object]:
        """Return the readers that a plane shares with its stack's entry. They may hold all decoded planes."""
        stack = self._load_entry(record.parent_record) if isinstance(record, PlaneRecord) else None
        return () if stack is None else stack.readers

    def _load_entry(self, record: Record) -> Any:
        """Return the entry of `record`, or None if no process has stored it."""
        if record in self._restored:
            self._restored.move_to_end(record)
            return self._restored[record]
        if record not in self._slots or (stored := self.memory.get(self._slots[record])) is None:
            return None
        value = _EntryUnpickler(stored, self._get_stack_readers(record)).load()
        self._restored[record] = value
        if len(self._restored) > _MAX_RESTORED_ENTRIES:
            self._restored.popitem(last=False)
        return value

    def _store_entry(self, record: Record, value: object, external: Sequence[object] = ()) -> None:
        structure = io.BytesIO()
        pickler = _EntryPickler(structure, external or self._get_stack_readers(record))
        pickler.dump(value)
        parts: list[bytes | memoryview] = [structure.getvalue(), *(array.raw() for array in pickler.arrays)]
        fraction = 1.0 if sum(map(len, parts)) <= _SMALL_ENTRY_BYTES else 1 - _RESERVED_FRACTION
        self.memory.put(self._slots[record], parts, int(fraction * self.memory.budget))

    def _open_item(self, record: UserRecord) -> Example:
        item = record.fetch_item()
        arrays = [np.asarray(part) for part in item]
        checksums = [self._checksums.get_checksum((record, i), item[i], array) for i, array in enumerate(arrays)]
        if record not in self._slots:
            return record.from_arrays(arrays, self.config)
        if (stored := self.memory.get(self._slots[record])) is None:
            self._new_item = _NewItem(record.from_arrays(arrays, self.config), arrays, checksums)
            return self._new_item.example
        stored_checksums, example = _EntryUnpickler(stored, arrays).load()
        if stored_checksums != checksums:
            return record.from_arrays(arrays, self.config)
        example.config = self.config
        return example

    def open(self, record: Record) -> Example:
        if isinstance(record, UserRecord):
            return self._open_item(record)
        if (example := self._load_entry(record)) is not None:
            example.config = self.config
            return example
        if not isinstance(record, PlaneRecord):
            return record.open(self.config, self.class_names)
        if (stack := self._load_entry(record.parent_record)) is None:
            stack = MeasuredStack.from_record(record.parent_record, self.config)
            self._store_entry(record.parent_record, stack)
            stack = self._load_entry(record.parent_record) or stack
        return record.open_in_stack(stack, self.config, self.class_names)

    def store_example(self, record: Record, example: Example) -> None:
        """Store `example`. Call this after reading it, when it holds its decoded pixels and statistics."""
        if isinstance(record, UserRecord):
            new, self._new_item = self._new_item, None
            if new is not None and new.example is example:
                self._store_entry(record, (new.checksums, _copy_without_config(example)), new.arrays)
        elif record in self._slots and record not in self._restored:
            self._store_entry(record, _copy_without_config(example))
