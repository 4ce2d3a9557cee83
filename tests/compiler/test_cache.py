import os
import shutil
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from support.compiled import whole
from support.systems import let_everyone_write, needs_posix

import fusel
from fusel import api
from fusel.backends.cpu.backend import CpuBackend
from fusel.backends.cpu.machine import host_cpu
from fusel.compiler.compilation import Compilation
from fusel.compiler.store import cache, image_sections
from fusel.compiler.store.digest import digest_module
from fusel.hlo.attributes import Literal
from fusel.runtime.lowlevel.library import native_runtime

X = np.float32([1, 2])


def adding(number):
    return f"""ENTRY e {{
      x = f32[2] parameter(0)
      c = f32[2] constant({{{number}, 0}})
      ROOT r = f32[2] add(x, c)
    }}"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    native_runtime()  # Now, or the first test would find its entry too.
    monkeypatch.delenv("FUSEL_CACHE")
    monkeypatch.setenv("FUSEL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(image_sections, "compiler_identity", lambda: "the compiler under test")
    return tmp_path / "cache"


@pytest.fixture
def compiles(monkeypatch):
    done, image = [], Compilation.unbound

    def counted(self, is_stepped=False, **options):
        done.extend([] if is_stepped else [self])
        return image(self, is_stepped=is_stepped, **options)

    monkeypatch.setattr(Compilation, "unbound", counted)
    return done


def entries(folder):
    """Those of programs, and not of their functions."""
    return sorted(folder.glob("?/*.fusel"))


def test_a_hit_from_text_neither_parses_nor_compiles(compiles, monkeypatch):
    first = fusel.compile(adding(5))
    monkeypatch.setattr(api, "parse", lambda text: pytest.fail("the text was parsed"))
    second = fusel.compile(adding(5))
    assert second(X).tolist() == [6, 2]
    assert second.memory == first.memory
    assert len(compiles) == 1


def test_a_module_hits_whatever_its_names_and_thread_count(compiles):
    fusel.compile(fusel.parse(adding(5)))
    program = fusel.compile(fusel.parse(adding(5).replace("x", "y")), threads=3)
    assert (program(X).tolist(), program.executable.threads, len(compiles)) == ([6, 2], 3, 1)


def test_modules_that_differ_in_any_one_way_have_different_digests():
    base = """
      f { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
      ENTRY e {
        x = f32[2,2] parameter(0)
        y = f32[2,2] parameter(1)
        z = f32[] constant(0)
        k = f32[2,2] constant({{1, 1}, {1, 1}})
        d = f32[2,2]{1,0} subtract(x, y)
        m = f32[2,2] multiply(d, k)
        ROOT r = f32[2] reduce(m, z), dimensions={0}, to_apply=f
      }"""
    edits = [
        ("add(a, b)", "maximum(a, b)"),
        ("subtract(x, y)", "subtract(y, x)"),
        ("constant(0)", "constant(-0.0)"),
        ("{1, 1}}", "{1, 2}}"),
        ("{{1, 1}, {1, 1}}", "{{2, 2}, {2, 2}}"),
        ("dimensions={0}", "dimensions={1}"),
        ("{1,0} subtract", "{0,1} subtract"),
        ("f32", "f64"),
        ("subtract(x, y)", "subtract(x, y), control-predecessors={k}"),
        ("m = f32[2,2] multiply(d, k)\n        ROOT r", "ROOT m = f32[2,2] multiply(d, k)\n r"),
    ]
    texts = [base, *(base.replace(*edit) for edit in edits)]
    assert len({digest_module(fusel.parse(text)) for text in texts}) == len(texts)


def test_jitted_functions_share_code_but_keep_their_own_callbacks(compiles):
    for function in np.sin, np.cos:
        fast = fusel.jit(lambda x, f=function: jax.pure_callback(f, jax.ShapeDtypeStruct((2,), x.dtype), x))
        np.testing.assert_allclose(fast(X), function(X), rtol=1e-6)
    assert len(compiles) == 1


@pytest.mark.parametrize("read", [str, fusel.parse])
def test_a_hit_can_be_profiled_and_saved(compiles, read, tmp_path):
    fusel.compile(read(adding(5)))
    program = fusel.compile(read(adding(5)))
    assert program.profile(X).result.tolist() == [6, 2]
    program.save(tmp_path / "p.fusel")
    assert fusel.load_executable(tmp_path / "p.fusel")(X).tolist() == [6, 2]
    assert len(compiles) == 1


def test_checkpoints_of_a_model_share_an_entry_that_holds_no_weights(compiles, folder):
    x = whole(2, 256)
    for seed in range(2):
        w, b = whole(256, 256, seed=seed), whole(256, seed=seed)
        function = fusel.jit(lambda x, w=w, b=b: x @ w + b)
        assert np.array_equal(fusel.compile(function.lower(x))(x), x @ w + b)
    (entry,) = entries(folder)
    assert entry.stat().st_size < 50_000
    assert not any(b.tobytes() in path.read_bytes() for path in folder.glob("*/*.fusel"))
    assert sum(not each.name.endswith("prologue") for each in compiles) == 1


def test_texts_that_differ_in_their_weights_share_code_and_keep_their_values(compiles):
    for first in 5, 6:
        numbers = ", ".join(map(str, range(first, first + 2000)))
        assert fusel.compile(f"ROOT c = s32[2000] constant({{{numbers}}})")()[1] == first + 1
    assert len(compiles) == 1


def test_changing_a_module_afterwards_changes_nothing(tmp_path):
    module = fusel.parse("ENTRY e { x = f32[999] parameter(0)  ROOT r = f32[999] add(x, x) }")
    values = np.arange(999, dtype=np.float32)
    constant = fusel.hlo.build.builder.Builder(module.entry).constant(values)
    constant.attrs = Literal(values)
    module.entry.root.set_operands([module.entry.parameters[0], constant])
    program, zeros, expected = fusel.compile(module), np.zeros_like(values), values.tolist()
    values[:] = -1
    module.entry.root = module.entry.parameters[0]
    program.save(tmp_path / "p.fusel")
    assert program(zeros).tolist() == program.profile(zeros).result.tolist() == expected
    assert "997, 998" in (tmp_path / "p.fusel").read_text("latin-1")


def test_another_cpu_or_compiler_misses(compiles, monkeypatch):
    fusel.compile(adding(5))
    for change in ({"cpu": "generic"}, {"cache_bytes": (1 << 10, 1 << 20, 1 << 21)}, {"task_cycles": 1}):
        monkeypatch.setattr(CpuBackend, "machine", lambda _, change=change: replace(host_cpu(), **change))
        fusel.compile(adding(5))
    monkeypatch.setattr(image_sections, "compiler_identity", lambda: "the next release")
    fusel.compile(adding(5))
    assert len(compiles) == 5


def test_the_compilers_identity_follows_its_source(tmp_path):
    (tmp_path / "passes").mkdir()
    shutil.copy(fusel.release.__file__, tmp_path)

    def identity(source, then=""):
        (tmp_path / "passes" / "fold.py").write_text(source)
        code = f"import release, os, time\n{then}\nprint(release.compiler_identity())"
        return subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)

    assert identity("a = 1") == identity("a = 1") != identity("a = 2")
    assert fusel.release.VERSION in identity("a = 1")
    assert identity("a = 1", then="os.utime('passes/fold.py', (0, time.time()))") == "None\n"


def test_nothing_is_kept_when_the_cache_is_off(folder, monkeypatch):
    monkeypatch.setenv("FUSEL_CACHE", "0")
    assert fusel.compile(adding(5))(X).tolist() == [6, 2]
    assert not folder.exists()


def test_nothing_is_kept_by_a_compiler_that_is_being_edited(folder, monkeypatch):
    monkeypatch.setattr(image_sections, "compiler_identity", lambda: None)
    assert fusel.compile(adding(5))(X).tolist() == [6, 2]
    assert not folder.exists()


@pytest.mark.skipif(sys.platform != "linux", reason="the folder is another one elsewhere")
def test_the_default_folder_is_the_users_and_private(tmp_path, monkeypatch):
    monkeypatch.delenv("FUSEL_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    fusel.compile(adding(5))
    (entry,) = entries(tmp_path / "fusel")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (entry, *entry.parents[:2])] == [
        0o600,
        0o700,
        0o700,
    ]


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry, _: entry.write_bytes(b""),
        lambda entry, _: entry.write_bytes(entry.read_bytes()[:-100]),
        lambda entry, _: entry.write_bytes(entry.read_bytes().replace(b"text", b"test")),
        lambda entry, other: other.replace(entry),
        lambda entry, _: let_everyone_write(entry),
        pytest.param(lambda entry, _: (entry.unlink(), os.mkfifo(entry)), marks=needs_posix),
    ],
)
def test_an_entry_that_cannot_be_trusted_is_compiled_again_and_replaced(folder, compiles, damage):
    fusel.compile(adding(5))
    (entry,) = entries(folder)
    fusel.compile(adding(6))
    damage(entry, *set(entries(folder)) - {entry})
    assert [fusel.compile(adding(5))(X)[0] for _ in range(2)] == [6, 6]
    assert len(compiles) == 3


@needs_posix
def test_another_users_entry_is_not_used(compiles, monkeypatch):
    fusel.compile(adding(5))
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    fusel.compile(adding(5))
    assert len(compiles) == 2


def test_a_folder_that_cannot_be_written_is_no_error(folder, capfd):
    folder.write_text("a file is in the way")
    assert fusel.compile(adding(5))(X).tolist() == [6, 2]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("bound", ["_SHELF_BYTES", "_SHELF_ENTRIES"])
def test_the_least_recently_used_entries_make_room(folder, monkeypatch, bound):
    fusel.compile(adding(5))
    (entry,) = entries(folder)
    size, now = entry.stat().st_size, time.time()
    foreign, recent, stale = (entry.with_name(name) for name in ("notes", *(n * 64 + ".fusel" for n in "01")))
    for age, path in enumerate([recent, stale, entry, foreign], 1):
        path.write_bytes(entry.read_bytes())
        os.utime(path, (now - age * 60,) * 2)
    fusel.compile(adding(5))  # A hit makes the oldest entry the newest.
    monkeypatch.setattr(cache, bound, 2 * size if bound == "_SHELF_BYTES" else 2)
    cache._evict(entry.parent, cache._SHELF_BYTES)
    assert set(entry.parent.iterdir()) == {entry, recent, foreign}


def test_many_programs_stay_within_the_bound(folder, monkeypatch):
    monkeypatch.setattr(cache, "_SHELF_ENTRIES", 1)
    for number in range(20):
        fusel.compile(adding(number))
    assert {len(os.listdir(shelf)) for shelf in folder.iterdir()} == {1}


def test_a_program_too_large_for_the_cache_is_not_written(folder, monkeypatch):
    monkeypatch.setattr(cache, "_SHELF_BYTES", 100)
    fusel.compile(adding(5))
    assert not folder.exists()


def test_concurrent_writers_leave_one_good_entry(folder, compiles):
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda _: fusel.compile(adding(5))(X)[0], range(6))) == [6] * 6
    compiles.clear()
    fusel.compile(adding(5))
    assert (len(list(folder.glob("*/*"))), compiles) == (1, [])


def test_a_killed_writer_leaves_no_entry_and_its_litter_is_cleared(folder):
    code = f"""if True:
        import os, fusel
        from fusel.compiler.store import image_sections
        image_sections.compiler_identity = lambda: "the compiler under test"
        os.replace = lambda *_: os.kill(os.getpid(), 9)
        fusel.compile({adding(5)!r})"""
    assert subprocess.run([sys.executable, "-B", "-c", code]).returncode in (-9, 9)
    (litter,) = folder.glob("*/.*")
    assert entries(folder) == []
    os.utime(litter, (0, 0))
    assert fusel.compile(adding(5))(X).tolist() == [6, 2]
    assert list(Path(litter.parent).iterdir()) == entries(folder) != []


def test_a_second_process_compiles_nothing_not_even_the_runtime():
    code = f"""if True:
        import sys, numpy as np, fusel
        from fusel.compiler.store import image_sections
        image_sections.compiler_identity = lambda: "the compiler under test"
        print(fusel.compile({adding(5)!r})(np.float32([1, 2])), "fusel.native.emission" in sys.modules)"""
    for has_compiled in (True, False):
        assert subprocess.check_output([sys.executable, "-c", code], text=True) == f"[6. 2.] {has_compiled}\n"


def test_the_runtime_of_another_python_is_not_reused(monkeypatch):
    """It knows where a tuple keeps its items."""
    monkeypatch.setattr("fusel.native.emission.emit_object", lambda text, _: text.encode())
    assert cache.cached_object("runtime", host_cpu(), lambda _: "ours") == b"ours"
    assert cache.cached_object("runtime", host_cpu(), lambda _: "again") == b"ours"
    with monkeypatch.context() as patch:
        patch.setattr(sys.implementation, "cache_tag", "cpython-399")
        assert cache.cached_object("runtime", host_cpu(), lambda _: "theirs") == b"theirs"
