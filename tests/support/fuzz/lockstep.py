"""Random kernels for threads that work together, with no race but those that lockstep settles."""

import random
import textwrap

HEAD = """\
@T.prim_func
def main(A: T.Buffer((2, {n}), "int32"), G: T.Buffer((2, {n}), "int32")):
    for b in T.thread_binding(2, "blockIdx.x"):
        for ty in T.thread_binding({rows}, "threadIdx.y"):
            for tx in T.thread_binding({lanes}, "threadIdx.x"):
                with T.block("kernel"):
                    S = T.alloc_buffer(({n},), "int32", scope="shared")
                    R = T.alloc_buffer(({n},), "int32", scope="shared")
                    L = T.alloc_buffer((2,), "int32", scope="local")
                    U = T.alloc_buffer((1,), "int32", scope="local")
                    t = ty * {lanes} + tx
                    S[t], R[t], L[0], L[1], U[0] = A[b, t], t, A[b, t] + 1, 2, A[b, 0] % 3
                    T.tvm_storage_sync("shared")
"""
TAIL = "G[b, t] += S[t] * 3 + R[t] * 5 + L[0] * 7 + L[1] + U[0]"


class Writer:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.lanes, self.rows = rng.choice([(8, 1), (8, 2), (32, 1), (32, 2), (16, 4)])
        self.n, self.names, self.count = self.lanes * self.rows, [], 0

    def script(self):
        head = HEAD.format(n=self.n, rows=self.rows, lanes=self.lanes)
        return head + textwrap.indent(f"{self.body(3, True)}\n{TAIL}", " " * 20)

    def fresh(self):
        self.count += 1
        return f"x{self.count}"

    def own_place(self):
        """No two threads have the same."""
        rng = self.rng
        moved = f"(t * {rng.choice([1, 3, 5])} + {rng.choice(['1', '7', 'U[0]'])}) % {self.n}"
        return rng.choice(["t", "t", moved, f"{self.n - 1} - t"])

    def value(self, depth=2):
        rng = self.rng
        if not depth or rng.random() < 0.2:
            return rng.choice(["t", "tx", "ty", "3", "L[0]", "L[1]", "U[0]", *self.names])
        if rng.random() < 0.6:
            place = rng.choice([self.own_place(), "0", f"({self.value(depth - 1)}) % {self.n}"])
            return f"{rng.choice('SSR')}[{place}]"
        return f"({self.value(depth - 1)} {rng.choice('+-^')} {self.value(depth - 1)})"

    def body(self, depth, together):
        count = len(self.names)
        lines = [self.statement(depth, together) for _ in range(self.rng.randint(1, 4))]
        del self.names[count:]
        return "\n".join(lines)

    def under(self, head, depth, together, name=None, last=""):
        self.names += [name] * bool(name)
        inner = self.body(depth - 1, together) + last
        self.names = [each for each in self.names if each != name]
        return f"{head}:\n{textwrap.indent(inner, '    ')}"

    def statement(self, depth, together):
        rng, name, value = self.rng, self.fresh(), self.value()
        kinds = ["store"] * 4 + ["local", "let", "sync", "first", "global"]
        kinds += ["if", "if", "for", "for", "while"] * bool(depth) + ["reduce"] * together
        match rng.choice(kinds):
            case "store":
                return f"{rng.choice('SSR')}[{self.own_place()}] = {value}"
            case "local":
                return f"L[{rng.randrange(2)}] = {value}"
            case "let":
                self.names.append(name)
                return f"{name}: T.int32 = {value}"
            case "sync":
                return 'T.tvm_storage_sync("shared")'
            case "first":
                return f"if t == {rng.randrange(self.n)}:\n    S[{rng.randrange(self.n)}] = {value}"
            case "global":
                return f"G[b, t] += {value}"
            case "reduce":
                reducer = "T.comm_reducer(lambda x, y: x + y, [T.int32(0)])"
                across = rng.choice(["tx", "ty", "tx, ty"])
                return (
                    f'T.attr({reducer}, "reduce_scope", 0)\n'
                    f"T.tvm_thread_allreduce(1, {value}, tx != 2, L[1], {across})"
                )
        is_uniform = rng.random() < 0.3
        steer, together = "U[0]" if is_uniform else value, together and is_uniform
        match rng.choice(["if", "if", "for", "while"]):
            case "if":
                test = rng.choice([f"{steer} % 3 > 0", f"{steer} < 5"])
                sides = [f"if {test}", "else"][: rng.randint(1, 2)]
                return "\n".join(self.under(side, depth, together) for side in sides)
            case "for":
                return self.under(f"for {name} in range({steer} % 3)", depth, together, name)
        start = f'{name} = T.alloc_buffer((), "int32", scope="local")\n{name}[()] = {steer} % 3\n'
        return start + self.under(
            f"while {name}[()] > 0", depth, together, last=f"\n{name}[()] -= 1"
        )
