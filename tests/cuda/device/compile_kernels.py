import pytest
from cubins import SHARED_BYTES, compile_launch, launches

LAUNCHES = launches()


def test_every_kernel_is_listed():
    from forerun.backends.cuda.kernels import (
        attention,
        cache,
        embedding,
        experts,
        matmul,
        mesh,
        ranking,
        recurrent,
        rows,
        sparse,
    )

    defined = {
        name
        for module in (attention, cache, embedding, experts, matmul, mesh, ranking, recurrent, rows, sparse)
        for name, value in vars(module).items()
        if hasattr(value, "fn")
        and value.fn.__module__ == module.__name__
        and value.fn.__annotations__["return"] is None
    }
    assert {name for name in defined if name[0] != "_"} == {x.kernel.__name__ for x in LAUNCHES.values()}


@pytest.mark.parametrize("architecture", SHARED_BYTES)
def test_kernels_fit_without_spilling(architecture):
    # The further forms of a kernel differ by plain arithmetic, so each is compiled for one card.
    forms = [name for name in LAUNCHES if " " in name and not name.startswith(("matmul bf16", "attend"))]
    others = set(forms) - set(forms[list(SHARED_BYTES).index(architecture) :: 3])
    cubins = {
        name: compile_launch(name, x, architecture) for name, x in LAUNCHES.items() if name not in others
    }
    print(*cubins.values(), sep="\n")
    for cubin in cubins.values():
        assert cubin.spilled_bytes == 0, cubin
        assert cubin.shared_bytes <= SHARED_BYTES[architecture], cubin
        assert 0 < cubin.code_bytes < 128 << 10, cubin
        assert all(x.startswith("mma.sync") for x in cubin.instructions), cubin
        if cubin.name.startswith("matmul"):  # no shared memory, barrier or division in the loop
            assert not cubin.loop.keys() & {"STS", "LDS", "LDSM", "BAR", "MUFU", "I2F", "I2FP"}, cubin
    assert cubins["attend"].pipelined
    assert cubins["attend prefill"].pipelined
    assert cubins["attend prefill"].instructions == cubins["attend"].instructions != []
    # Weights and inputs go straight to registers. Shared memory serves only the sum of the parts.
    assert all(cubins[name].barriers == 1 for name in ("matmul", "matmul bf16"))
    assert cubins["matmul bf16"].instructions == cubins["matmul bf16 prefill"].instructions != []
