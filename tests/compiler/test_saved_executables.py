import hashlib
import io
import mmap
import os
import struct
import sys
from dataclasses import replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from support.images import run_python
from support.systems import IS_WINDOWS

import fusel
from fusel.backends.cpu.backend import CpuBackend
from fusel.backends.cpu.machine import host_cpu
from fusel.compiler.compilation import Compilation
from fusel.compiler.store import image_sections
from fusel.compiler.store.container import write_container
from fusel.errors import ArgumentError, ParseError, UnsupportedError
from fusel.hlo.arguments import flatten

# Written by fusel 0.1.0. Never write it again: it proves that old files still open.
VERSION_1 = Path(__file__).parent / "fixtures" / "version1.fusel"
# The same for format 2, with the weights of `MODEL`.
VERSION_2 = VERSION_1.with_name("version2.fusel")
ROWS = str((np.arange(1200).reshape(30, 40) % 100).tolist()).replace("[", "{").replace("]", "}")
MODEL = f"""ENTRY e {{
  x = f32[40,30] parameter(0)
  w = s8[30,40] constant({ROWS})
  t = s8[40,30] transpose(w), dimensions={{1,0}}
  c = f32[40,30] convert(t)
  ROOT r = f32[40,30] add(x, c)
}}"""
TABLE = f"""ENTRY e {{
  p = (s32[], token[]) parameter(0)
  i = s32[] get-tuple-element(p), index=0
  t = token[] get-tuple-element(p), index=1
  table = bf16[600] constant({{{", ".join(str(n % 200) for n in range(600))}}})
  row = bf16[2] dynamic-slice(table, i), dynamic_slice_sizes={{2}}
  inner = (token[], s32[]) tuple(t, i)
  ROOT r = (bf16[2], (token[], s32[])) tuple(row, inner)
}}"""


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setattr(image_sections, "compiler_identity", lambda: "the compiler under test")
    fusel.compile(TABLE).save(tmp_path / "table.fusel")
    return tmp_path / "table.fusel"


def looks_up(program):
    row, (_, index) = program((203, None))
    return (row.tolist(), row.dtype.name, index) == ([3, 4], "bfloat16", 203)


def test_loading_neither_parses_nor_compiles(saved, monkeypatch):
    monkeypatch.setattr("fusel.hlo.text.parser.parse_hlo", lambda *_: pytest.fail("the HLO was parsed"))
    program = fusel.load_executable(saved, threads=3)
    assert looks_up(program)
    assert program.executable.threads == 3
    (constant,) = program.executable.image.interface.constants
    assert constant.ctypes.data % 64 == 0


def test_an_object_emitted_in_one_process_runs_in_another(saved):
    printed = run_python(f"""
        import fusel
        from fusel.compiler.store import image_sections
        image_sections.compiler_identity = lambda: "the compiler under test"
        program = fusel.load_executable({str(saved)!r})
        print(program((203, None))[0], "fusel.compiler.compilation" in sys.modules)
    """)
    assert printed == "[3 4] False\n"


def test_a_loaded_program_can_be_profiled_and_saved_again(saved):
    program = fusel.load_executable(saved)
    assert program.profile((203, None)).result[0].tolist() == [3, 4]
    before = saved.read_bytes()
    program.save(saved)
    assert saved.read_bytes() == before
    assert os.listdir(saved.parent) == [saved.name]


@pytest.mark.parametrize(
    "change",
    [
        (CpuBackend, "machine", lambda _: replace(host_cpu(), cpu="generic")),
        (image_sections, "compiler_identity", lambda: "the next release"),
        (image_sections, "compiler_identity", lambda: None),
    ],
)
def test_another_cpu_or_release_compiles_the_stored_hlo(saved, monkeypatch, change):
    compiles, image = [], Compilation.unbound
    monkeypatch.setattr(Compilation, "unbound", lambda self, **_: compiles.append(self) or image(self))
    monkeypatch.setattr(*change)
    assert looks_up(fusel.load_executable(saved))
    assert len(compiles) == 1


def test_a_file_of_version_1_opens():
    assert VERSION_1.read_bytes()[8:12] == b"\1\0\0\0"
    assert looks_up(fusel.load_executable(VERSION_1))


def test_a_file_of_version_2_opens_and_can_be_saved_again(tmp_path):
    assert VERSION_2.read_bytes()[8:12] == b"\2\0\0\0"
    fusel.load_executable(VERSION_2).save(tmp_path / "again.fusel")
    x = np.ones((40, 30), np.float32)
    assert np.array_equal(fusel.load_executable(tmp_path / "again.fusel")(x), fusel.evaluate(MODEL, x))


@pytest.mark.parametrize("fixture", [VERSION_1, VERSION_2])
def test_a_cut_or_damaged_file_of_either_version_says_so(fixture, tmp_path):
    data = fixture.read_bytes()
    for damaged in data[:-1], data[:100], data[:-9] + bytes([data[-9] ^ 4]) + data[-8:]:
        (tmp_path / "p").write_bytes(damaged)
        with pytest.raises(ParseError, match="damaged or cut short"):
            fusel.load_executable(tmp_path / "p")


def test_weights_are_saved_once_as_bytes_and_mapped(tmp_path):
    table, path = np.arange(1 << 19, dtype=np.float32), tmp_path / "p.fusel"
    fusel.compile(fusel.jit(lambda n: jnp.asarray(table)[n]).lower(np.int32(0))).save(path)
    assert path.read_bytes().count(table.tobytes()) == 1
    assert path.stat().st_size < 1.01 * table.nbytes
    program = fusel.load_executable(path)
    program.save(path)  # Which leaves the mapping as it was.
    assert program(77) == program.profile(77).result == 77
    held = program.executable.image.interface.constants[0]
    assert isinstance(held.base.base.obj, mmap.mmap) != IS_WINDOWS
    path.write_bytes(path.read_bytes()[:-4096])
    with pytest.raises(ParseError, match="damaged or cut short"):
        fusel.load_executable(path)


def test_a_weight_that_is_not_there_is_named():
    with pytest.raises(fusel.FuselError, match=r"w stands for weight 0, but the module has no such f32\[9\]"):
        fusel.compile("ROOT w = f32[9] weight(), weight=0")


def test_the_layout_is_the_documented_one(saved):
    data = saved.read_bytes()
    magic, version, count = struct.unpack_from("<8sII", data)
    assert (magic, version) == (b"\x89FUSEL\r\n", 2)
    assert data[16:48] == hashlib.sha256(data[:16] + data[48:]).digest()
    rows = [struct.unpack_from("<16sQQ", data, 48 + 32 * n) for n in range(count)]
    sections = {name.rstrip(b"\0"): data[offset : offset + size] for name, offset, size in rows}
    assert sections[b"hlo"].decode() == str(fusel.parse(TABLE))
    assert sections[b"release"].decode() == fusel.release.VERSION


def test_the_hlo_alone_is_enough_and_unknown_sections_are_ignored(tmp_path):
    with open(tmp_path / "p.fusel", "wb") as file:
        write_container(file, {"novelty": b"?", "hlo": TABLE.encode()})
    assert looks_up(fusel.load_executable(tmp_path / "p.fusel"))


def test_stablehlo_is_stored_as_hlo(tmp_path, monkeypatch):
    text = """func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
      %y = stablehlo.negate %x : tensor<2xf32>
      return %y : tensor<2xf32>
    }"""
    fusel.compile(text).save(tmp_path / "p.fusel")
    monkeypatch.setattr(image_sections, "compiler_identity", lambda: "the next release")
    (result,) = flatten(fusel.load_executable(tmp_path / "p.fusel")(np.float32([1, -2])))
    assert result.tolist() == [-1, 2]


def test_any_changed_or_missing_byte_is_noticed(saved):
    data = saved.read_bytes()
    for position in [*range(120), *range(120, len(data), 97)]:
        flipped = data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]
        for damaged in flipped, data[:position]:
            saved.write_bytes(damaged)
            with pytest.raises(fusel.FuselError, match=r"table\.fusel: error: "):
                fusel.load_executable(saved)


def test_a_later_format_asks_for_an_upgrade(saved):
    data = saved.read_bytes()
    saved.write_bytes(data[:8] + b"\3" + data[9:])
    with pytest.raises(UnsupportedError, match=r"format 3.*upgrade fusel"):
        fusel.load_executable(saved)


def test_a_wrong_file_or_path_is_named(tmp_path):
    program, empty = fusel.compile(TABLE), io.BytesIO()
    write_container(empty, {})
    for content, message in (TABLE.encode(), "not a saved executable"), (empty.getvalue(), "no program"):
        (tmp_path / "p").write_bytes(content)
        with pytest.raises(ParseError, match=message):
            fusel.load_executable(tmp_path / "p")
    for path in tmp_path, tmp_path / "absent" / "p", "", "a\0", 3:
        for use in fusel.load_executable, program.save:
            with pytest.raises(ArgumentError, match=r"cannot (read|write)|path"):
                use(path)


def test_a_saved_executable_is_not_mistaken_for_a_program(saved):
    with pytest.raises(ParseError, match=r"saved executable, which fusel\.load_executable reads"):
        fusel.load(saved)


def test_a_program_with_a_callback_is_refused_since_the_file_could_never_run(tmp_path):
    program = fusel.compile("""ROOT c = (f32[]) custom-call(), backend_config={index = 0 : ui64},
        custom_call_target="xla_ffi_python_cpu_callback" """)
    with pytest.raises(UnsupportedError, match="calls back into Python"):
        program.save(tmp_path / "p")
    assert os.listdir(tmp_path) == []


def test_a_failed_save_leaves_the_old_file(saved, monkeypatch):
    program, before = fusel.load_executable(saved), saved.read_bytes()

    def fill_the_disk(file, sections):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("fusel.compiler.store.executables.write_container", fill_the_disk)
    with pytest.raises(ArgumentError, match="No space left"):
        program.save(saved)
    assert (saved.read_bytes(), os.listdir(saved.parent)) == (before, [saved.name])


def test_a_call_runs_no_python_frame():
    program = fusel.compile("ENTRY e { x = f32[2] parameter(0)  ROOT r = f32[2] negate(x) }")
    x, events = np.float32([1, 2]), []
    sys.setprofile(lambda frame, event, _: events.append(event))
    result = program(x)
    sys.setprofile(None)
    assert result.tolist() == [-1, -2]
    assert "call" not in events
