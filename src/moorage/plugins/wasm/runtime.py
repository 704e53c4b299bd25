"""Compiling and running a guest in wasmtime, within limits on time and memory."""

import ctypes
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import wasmtime

from moorage.objects.errors import InputError
from moorage.plugins.wasm.abi import (
    EXPORTS,
    IMPORTS,
    WASI,
    Call,
    Exited,
    GuestError,
    Imports,
    refusal,
)

_TICKS_PER_TIMEOUT = 10
_MAX_TABLE_ELEMENTS = 100_000
_MAX_READ_BYTES = 16 * 2**20
_STARTERS = ("_initialize", "_start")


@dataclass(frozen=True)
class Guest:
    """Compiled and checked. It holds nothing of wasmtime's, so it needs no closing."""

    code: bytes
    exports: frozenset[str]


def _engine() -> wasmtime.Engine:
    config = wasmtime.Config()
    config.epoch_interruption = True
    config.parallel_compilation = False  # its threads would never end
    # Each of these could take memory that the limit on the guest's one memory does not count.
    config.wasm_threads = False
    config.wasm_gc = False
    config.wasm_memory64 = False
    config.wasm_multi_memory = False
    return wasmtime.Engine(config)


@lru_cache(maxsize=4)
def compile_guest(source: bytes | str) -> Guest:
    """`source` is a module, or its text. Remembered, since compiling takes a second for each MB."""
    try:
        with _engine() as engine, wasmtime.Module(engine, source) as module:
            if problems := [*_export_problems(module), *_import_problems(module)]:
                raise InputError(*problems)
            return Guest(bytes(module.serialize()), frozenset(e.name for e in module.exports))
    except wasmtime.WasmtimeError as error:
        raise InputError(f"is not WebAssembly: {' '.join(str(error).split())[:300]}") from None


def _signature(params: Iterable[object], results: Iterable[object]) -> str:
    return f"({', '.join(map(str, params))}) -> ({', '.join(map(str, results))})"


def _signature_of(kind: object) -> str:
    if not isinstance(kind, wasmtime.FuncType):
        return "not a function"
    return _signature(kind.params, kind.results)


def _export_problems(module: wasmtime.Module) -> Iterator[str]:
    exports = {each.name: each.type for each in module.exports}
    if not isinstance(exports.get("memory"), wasmtime.MemoryType):
        yield "does not export its memory as `memory`"
    if not exports.keys() & EXPORTS.keys():
        yield "exports no plugin function, such as `filter` or `score`"
    for name, result in (EXPORTS | dict.fromkeys(_STARTERS, "")).items():
        if name in exports and (found := _signature_of(exports[name])) != f"() -> ({result})":
            yield f"its export `{name}` is {found}; it must be () -> ({result})"
    for name in ("prescore", "normalizescore"):
        if name in exports and "score" not in exports:
            yield f"exports `{name}` without `score`"


def _import_problems(module: wasmtime.Module) -> Iterator[str]:
    for each in module.imports:
        found, function = _signature_of(each.type), IMPORTS.get((each.module, each.name or ""))
        if function is not None:
            form = inspect.signature(function)
            params = ["i64" if name == "precision" else "i32" for name in form.parameters][1:]
            wanted = _signature(params, ["i32"] if form.return_annotation else [])
            if found != wanted:
                yield f"imports {each.module} `{each.name}` as {found}; it is {wanted}"
        elif each.module != WASI or not found.endswith("-> (i32)"):
            yield f"imports {each.module} `{each.name}`, which the host does not have"


def _with_unsigned(function: Callable[..., Any], imports: Imports, *args: int) -> Any:
    return function(imports, *[each & 0xFFFFFFFF for each in args])


class Runtime:
    """One guest, loaded. Closing it frees its code and every instance."""

    def __init__(self, guest: Guest, imports: Imports, timeout: float, memory_bytes: int) -> None:
        self.imports = imports
        self.timeout = timeout
        self.memory_bytes = memory_bytes
        self.instances: set[Instance] = set()
        self.engine = _engine()
        self.module = wasmtime.Module.deserialize(self.engine, guest.code)
        self.linker = wasmtime.Linker(self.engine)
        wanted = {(each.module, each.name or ""): each.type for each in self.module.imports}
        for (module, name), kind in wanted.items():
            assert isinstance(kind, wasmtime.FuncType)
            function = IMPORTS.get((module, name)) or partial(lambda n, *args: n, refusal(name))
            self.linker.define_func(module, name, kind, partial(_with_unsigned, function, imports))
        self._closing = threading.Event()
        self._ticker = threading.Thread(target=self._tick, name="wasm clock", daemon=True)
        self._ticker.start()

    def _tick(self) -> None:
        while not self._closing.wait(self.timeout / _TICKS_PER_TIMEOUT):
            self.engine.increment_epoch()

    def close(self) -> None:
        self._closing.set()
        self._ticker.join()
        for instance in list(self.instances):
            instance.close()
        for each in (self.linker, self.module, self.engine):
            each.close()


class Instance:
    """A running guest. After a call that raises, it is closed."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._memory: wasmtime.Memory | None = None
        self._store = store = wasmtime.Store(runtime.engine)
        store.set_limits(runtime.memory_bytes, _MAX_TABLE_ELEMENTS, 1, 4, 1)
        runtime.instances.add(self)
        make = partial(runtime.linker.instantiate, module=runtime.module)
        self._exports = dict(self._guarded("instantiate", make, Call()).exports(store))
        self._memory = self._exports["memory"]
        for name in _STARTERS:
            if name in self._exports:
                self.call(name, Call())

    @property
    def closed(self) -> bool:
        return self not in self._runtime.instances

    def call(self, export: str, call: Call) -> Any:
        return self._guarded(export, self._exports[export], call)

    def _guarded(self, name: str, function: Callable[[Any], Any], call: Call) -> Any:
        runtime = self._runtime
        runtime.imports.memory, runtime.imports.call = self, call
        self._store.set_epoch_deadline(_TICKS_PER_TIMEOUT + 1)
        try:
            return function(self._store)
        except (wasmtime.Trap, wasmtime.WasmtimeError, GuestError) as error:
            if name in _STARTERS and isinstance(error, Exited) and not error.code:
                return None
            problem = self._explain(error)
        if output := " ".join(call.output.decode(errors="replace").split()):
            problem = f"{output}: {problem}"
        self.close()
        raise GuestError(f"wasm: {name} error: {problem}")

    def _explain(self, error: Exception) -> str:
        runtime = self._runtime
        if isinstance(error, wasmtime.Trap) and error.trap_code is wasmtime.TrapCode.INTERRUPT:
            return f"ran for longer than its timeout of {runtime.timeout:g} s"
        problem = str(error).strip().rstrip("\0").splitlines()[-1].strip()
        if self._memory and 2 * self._memory.data_len(self._store) > runtime.memory_bytes:
            problem += f" (near its memory limit of {runtime.memory_bytes / 2**20:g} MiB)"
        return problem

    def read(self, address: int, length: int) -> bytes:
        if length > _MAX_READ_BYTES:
            raise GuestError(f"passed {length} bytes, over the limit of {_MAX_READ_BYTES}")
        return ctypes.string_at(self._locate(address, length), length)

    def write(self, address: int, data: bytes) -> None:
        ctypes.memmove(self._locate(address, len(data)), data, len(data))

    def _locate(self, address: int, length: int) -> int:
        memory = self._memory
        if memory is None or address + length > memory.data_len(self._store):
            raise GuestError(f"passed {length} bytes at {address}, outside its memory")
        return (ctypes.cast(memory.data_ptr(self._store), ctypes.c_void_p).value or 0) + address

    def close(self) -> None:
        if not self.closed:
            self._runtime.instances.remove(self)
            self._store.close()
