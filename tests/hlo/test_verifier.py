import re

import pytest

from fusel.errors import FuselError, VerifyError
from fusel.hlo import attributes as at
from fusel.hlo import ops
from fusel.hlo.build.builder import Builder, build_computation
from fusel.hlo.dtype import DType
from fusel.hlo.module import Module
from fusel.hlo.shape import Shape
from fusel.hlo.text.parser import parse_hlo
from fusel.hlo.verifier import verify

PRELUDE = """HloModule test
sum {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  r = f32[] add(a, b)
}
ENTRY main {
  s = f32[] parameter(0)
  v = f32[3] parameter(1)
  m = f32[2,3] parameter(2)
  i = s32[] parameter(3)
  t = (f32[], s32[]) parameter(4)
  c = f32[1,2,3] parameter(5)
"""
GATHER = "offset_dims={0}, collapsed_slice_dims={0}, index_vector_dim=0"
SCATTER = "update_window_dims={0}, scatter_dims_to_operand_dims={0}, index_vector_dim=0, to_apply=sum"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("f32[3] add(v)", "number of operands must be 2, not 1"),
        ("f32[3] add(v, m)", "f32[3] and f32[2,3] must have the same shape"),
        ("f32[4] add(v, v)", "the result is f32[3], but is declared as f32[4]"),
        ("s32[] sine(i)", "i is s32[], but must have a floating-point or complex type"),
        ("f32[] negate(t)", "where an array is needed"),
        ("f32[3] select(v, v, v)", "the condition is f32[3]"),
        ("f32[3] clamp(m, v, v)", "the lower bound is f32[2,3]"),
        ("f32[2,3] broadcast(v), dimensions={0}", "does not have the sizes"),
        ("f32[5] reshape(m)", "has 6 elements, but f32[5] has 5"),
        ("f32[2,2] transpose(m), dimensions={0,0}", "do not permute"),
        ("f32[3] reverse(v), dimensions={1}", "has no axis 1"),
        ("f32[4] slice(v), slice={[0:4]}", "does not fit axis 0"),
        ("f32[5] concatenate(v, m), dimensions={0}", "may differ only in"),
        ("f32[0] pad(v, s), padding=-2_-2", "removes more than all"),
        ("f32[3] pad(v, i), padding=0_0", "the padding value is s32[]"),
        ("f32[2] bitcast(v)", "takes 12 bytes"),
        ("f64[] bitcast-convert(v)", "must have size 2"),
        ("f32[4] dynamic-slice(v, i), dynamic_slice_sizes={4}", "cannot fit in f32[3]"),
        ("f32[3] dynamic-update-slice(v, v)", "the start indices must cover"),
        (f"f32[3] gather(m, i), {GATHER}, start_index_map={{0,1}}, slice_sizes={{1,3}}", "have 1 entries"),
        (f"f32[3] gather(m, i), {GATHER}, start_index_map={{0}}, slice_sizes={{2,3}}", "must be 1 on the"),
        (f"f32[2,3] scatter(m, i, v), {SCATTER}, inserted_window_dims={{1}}", "cannot fit in f32[2,3]"),
        ("f32[] reduce(v, i), dimensions={0}, to_apply=sum", "the initial value i is s32[]"),
        ("s32[] reduce(i, i), dimensions={}, to_apply=sum", "sum takes (f32[], f32[])"),
        ("f32[3] reduce-window(v, s), window={size=1x1}, to_apply=sum", "must have 1 axes"),
        ("f32[3] sort(v), dimensions={0}, to_apply=sum", "the result of sum is f32[], but must be pred[]"),
        ("(f32[4], s32[4]) topk(v), k=4", "cannot take k=4"),
        ("f32[3] dot(m, v), lhs_contracting_dims={0}, rhs_contracting_dims={0}", "differ in size"),
        ("f32[1,1,2] convolution(c, c), window={size=2}, dim_labels=bf0_oi0->bf0", "spatial sizes {3}"),
        ("c64[3] fft(v), fft_type=RFFT, fft_length={4}", "must be f32[4]"),
        ("f32[2,3] cholesky(m)", "square matrices"),
        ("f32[] get-tuple-element(t), index=2", "has no element 2"),
        ("f32[] while(s), condition=sum, body=sum", "but is given (f32[])"),
        ("f32[] conditional(s, s), branch_computations={sum}", "must be pred[] or s32[]"),
        ("token[] after-all(s)", "s is f32[], but must be token[]"),
        ("token[] send-done(t), channel_id=1", "must be a send"),
        ("f32[3] all-reduce(v), replica_groups={{0,0}}, to_apply=sum", "exactly once"),
        ("f32[9] all-gather(v), replica_groups={{0,1}}, dimensions={0}", "is not 2 pieces"),
        ("f32[3] collective-permute(v), source_target_pairs={{0,1},{2,1}}", "a target only once"),
    ],
)
def test_an_ill_typed_instruction_is_refused_with_its_cause(line, cause):
    with pytest.raises(FuselError, match=re.escape(cause)):
        parse_hlo(f"{PRELUDE}  r = {line}\n}}")


@pytest.fixture
def module():
    def body(b, x):
        return b.emit(ops.ABS, b.emit(ops.NEGATE, x))

    return Module("test", build_computation("main", [Shape(DType.F32)], body))


def test_a_cycle_through_a_control_edge_is_refused(module):
    module.entry.root.operands[0].run_after(module.entry.root)
    with pytest.raises(VerifyError, match="in a cycle"):
        verify(module)


def test_recursion_is_refused(module):
    Builder(module.entry).emit(ops.CALL, module.entry.root, called=[module.entry])
    with pytest.raises(VerifyError, match="call each other"):
        verify(module)


@pytest.mark.parametrize(("number", "cause"), [(0, "0 is repeated"), (2, "1 is missing")])
def test_parameters_are_numbered_without_gaps_or_repeats(module, number, cause):
    Builder(module.entry).parameter(number, Shape(DType.F32))
    with pytest.raises(VerifyError, match=cause):
        verify(module)


def test_an_operand_must_list_its_user(module):
    module.entry.root.operands[0].users.clear()
    with pytest.raises(VerifyError, match="abs uses negate"):
        verify(module)


def test_a_listed_user_must_be_one(module):
    module.entry.parameters[0].users[module.entry.root] = None
    with pytest.raises(VerifyError, match="lists the user abs"):
        verify(module)


def test_attributes_must_suit_the_opcode(module):
    module.entry.root.attrs = at.Iota(0)
    with pytest.raises(VerifyError, match="cannot have the attributes"):
        verify(module)
