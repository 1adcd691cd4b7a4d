"""`T`: what a function is written with. Each name that is assigned here is a member."""

from typing import TYPE_CHECKING

from looptir.ir import dtype, layout
from looptir.ir.builder import maths, random, spellings
from looptir.ir.builder.maths import Function, Operator
from looptir.parser import extern, threads, wmma
from looptir.parser.constructs import HandleType, ScalarType, printing
from looptir.script import axis as axis
from looptir.script import statements

_IMPORTED = set(dir()) - {"axis"}

prim_func = statements.prim_func
macro = statements.macro
func_attr = statements.func_attr
assume = statements.assume
Buffer = statements.BufferType()
handle = HandleType()
alloc_buffer = statements.alloc_buffer
match_buffer = statements.match_buffer
decl_buffer = statements.decl_buffer
allocate = statements.allocate
allocate_const = statements.allocate_const
swizzle = layout.swizzle
cyclic = layout.cyclic
fragment = layout.fragment

grid = statements.grid
serial = statements.serial
parallel = statements.parallel
vectorized = statements.vectorized
unroll = statements.unroll
thread_binding = statements.thread_binding
block = statements.block
init = statements.init
reads = statements.reads
writes = statements.writes
where = statements.where
block_attr = statements.block_attr
meta_var = statements.meta_var
LetStmt = statements.LetStmt
Assert = statements.Assert
print = printing
atomic_add = statements.Atomic("atomic_add")
atomic_min = statements.Atomic("atomic_min")
atomic_max = statements.Atomic("atomic_max")
atomic_and = statements.Atomic("atomic_and")
atomic_or = statements.Atomic("atomic_or")
atomic_xor = statements.Atomic("atomic_xor")
atomic_exch = statements.Atomic("atomic_exch")
atomic_cas = statements.Atomic("atomic_cas")

attr = threads.attr
comm_reducer = threads.comm_reducer
env_thread = threads.env_thread
launch_thread = threads.launch_thread
tvm_storage_sync = threads.tvm_storage_sync
tvm_thread_allreduce = threads.tvm_thread_allreduce
tvm_thread_invariant = threads.tvm_thread_invariant
tvm_warp_activemask = threads.tvm_warp_activemask
tvm_warp_shuffle = threads.tvm_warp_shuffle
tvm_warp_shuffle_down = threads.tvm_warp_shuffle_down
tvm_warp_shuffle_up = threads.tvm_warp_shuffle_up

address_of = extern.address_of
call_extern = extern.call_extern
evaluate = extern.evaluate
ptx = extern.ptx
reinterpret = extern.reinterpret

const = maths.const
cast = maths.cast
Cast = maths.Cast
infinity = maths.infinity
min_value = maths.min_value
max_value = maths.max_value

bool = ScalarType(dtype.BOOL)
int8 = ScalarType(dtype.INT8)
int16 = ScalarType(dtype.INT16)
int32 = ScalarType(dtype.INT32)
int64 = ScalarType(dtype.INT64)
uint8 = ScalarType(dtype.UINT8)
uint16 = ScalarType(dtype.UINT16)
uint32 = ScalarType(dtype.UINT32)
uint64 = ScalarType(dtype.UINT64)
float16 = ScalarType(dtype.FLOAT16)
bfloat16 = ScalarType(dtype.BFLOAT16)
float32 = ScalarType(dtype.FLOAT32)
float64 = ScalarType(dtype.FLOAT64)
float8_e4m3fn = ScalarType(dtype.E4M3)
float8_e5m2 = ScalarType(dtype.E5M2)

exp = Function("exp")
exp2 = Function("exp2")
log = Function("log")
log2 = Function("log2")
log10 = Function("log10")
log1p = Function("log1p")
sqrt = Function("sqrt")
rsqrt = Function("rsqrt")
sin = Function("sin")
cos = Function("cos")
tan = Function("tan")
atan = Function("atan")
tanh = Function("tanh")
sigmoid = Function("sigmoid")
erf = Function("erf")
floor = Function("floor")
ceil = Function("ceil")
trunc = Function("trunc")
round = Function("round")
pow = Function("pow")
fma = Function("fma")
abs = Function("abs")
asin = Function("asin")
acos = Function("acos")
atan2 = Function("atan2")
sinh = Function("sinh")
cosh = Function("cosh")
asinh = Function("asinh")
acosh = Function("acosh")
atanh = Function("atanh")
exp10 = Function("exp10")
expm1 = Function("expm1")
cbrt = Function("cbrt")
hypot = Function("hypot")
erfc = Function("erfc")
lgamma = Function("lgamma")
tgamma = Function("tgamma")
copysign = Function("copysign")
nextafter = Function("nextafter")
ldexp = Function("ldexp")
remainder = Function("remainder")
fmin, fmax = maths.fmin, maths.fmax
signbit = maths.signbit
isfinite = maths.isfinite
isnan = Function("isnan")
isinf = Function("isinf")
raster_row = Function("raster_row")
raster_col = Function("raster_col")
zigzag = Function("zigzag")
bitwise_not = Function("~")
popcount = Function("popcount")
clz = Function("clz")
ctz = Function("ctz")
bit_reverse = Function("bit_reverse")
mulhi = Function("mulhi")

philox = random.philox
random_bits = random.random_bits
random_uniform = random.random_uniform
random_normal = random.random_normal

min = Operator("min")
max = Operator("max")
floordiv = Operator("//")
floormod = Operator("%")
truncdiv = Operator("truncdiv")
truncmod = fmod = Operator("truncmod")
shift_left = Operator("<<")
shift_right = Operator(">>")
bitwise_and = Operator("&")
bitwise_or = Operator("|")
bitwise_xor = Operator("^")
And = Operator("and")
Or = Operator("or")
all = maths.all_of
any = maths.any_of
Select = if_then_else = maths.if_then_else
Not = maths.Not
likely = maths.likely
ceildiv = maths.ceildiv

# TVM's earlier and later spellings.
e4m3_float8, e5m2_float8 = float8_e4m3fn, float8_e5m2
sblock, sblock_alloc_buffer, sblock_attr = block, alloc_buffer, block_attr
call_pure_extern, fabs, nearbyint, power = extern.call_pure_extern, abs, round, pow

# As TVM's printer spells them.
Add, Sub, Mul, Div, Mod = Operator("+"), Operator("-"), Operator("*"), spellings.Div, truncmod
FloorDiv, FloorMod, Min, Max = floordiv, floormod, min, max
EQ, NE, LT = Operator("=="), Operator("!="), Operator("<")
LE, GT, GE = Operator("<="), Operator(">"), Operator(">=")
IntImm = FloatImm = spellings.IntImm
Let, Ramp, Broadcast, Shuffle = (
    spellings.Let,
    spellings.Ramp,
    spellings.Broadcast,
    spellings.Shuffle,
)
Var = SizeVar = statements.Var
type_annotation, tvm_access_ptr = spellings.undef, extern.tvm_access_ptr
tvm_fill_fragment, tvm_mma_sync = wmma.tvm_fill_fragment, wmma.tvm_mma_sync
tvm_load_matrix_sync, tvm_store_matrix_sync = wmma.tvm_load_matrix_sync, wmma.tvm_store_matrix_sync
target, undef = statements.target, spellings.undef

if not TYPE_CHECKING:  # A type checker cannot work this out, and exports the same without it.
    __all__ = [name for name in dir() if name not in _IMPORTED and not name.startswith("_")]
