"""Python's record of each custom call agrees with the compiled handler's."""

from jax_biasfc import _cpu
from jax_biasfc._runtime.kernels import KERNELS


def test_python_and_cpp_describe_the_same_calls():
    def signature(kernel):
        buffers = [(name, "operand") for name in kernel.operands]
        buffers += [(name, "result") for name in kernel.results]
        return buffers + list(kernel.attributes.items()), kernel.joins_chains

    assert {name: signature(kernel) for name, kernel in KERNELS.items()} == _cpu.signatures()
    assert _cpu.handlers().keys() == {*KERNELS, "chain"}
