"""What `geqrf` and `qr` promise on every device, and their plans for every GPU."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from torch.autograd import forward_ad

from tests.ops.qr_gates import LAYOUTS, assert_empty, assert_factors, assert_gates, mixed_batch
from tests.ops.test_plans import GPUS

MODES = ("reduced", "complete", "r")
SMALL, ONE_LAUNCH, STEPS = range(3)


@pytest.fixture(autouse=True)
def our_kernels(k):
    with k.dispatch.paths.force("qr"):
        yield


@pytest.mark.parametrize("shape", [(2, 2), (40, 17), (17, 40)])
def test_gates(k, device, shape):
    assert_factors(k, mixed_batch(*shape).to(device))


def test_the_gates_refuse_a_factor_that_is_slightly_off():
    a = torch.randn(2, 16, 16)
    q, r = torch.linalg.qr(a)
    assert_gates(a, q, r)
    for wrong in ((q, r * 1.0001), (q * 1.0001, r / 1.0001), (q, r + 1e-20), (q * torch.nan, r)):
        with pytest.raises(AssertionError):
            assert_gates(a, *wrong)


def test_a_zero_column_has_no_reflector(k, device):
    packed, tau = k.geqrf(torch.tensor([[0.0, 1.0], [0.0, 2.0]], device=device))
    assert (packed.tolist(), tau.tolist()) == ([[0, 1], [0, 2]], [0, 0])


def test_ormqr_takes_the_reflectors(k, device):
    a = torch.randn(3, 50, 40, device=device)
    result = k.geqrf(a)
    rotated = torch.ormqr(result.a, result.tau, a, transpose=True)
    torch.testing.assert_close(rotated, result.a.triu(), rtol=0, atol=2e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_and_dtypes(k, device, layout):
    assert_factors(k, LAYOUTS[layout](40, 36, device))


def test_empty(k, device):
    assert_empty(k, device)


@pytest.mark.parametrize(
    ("a", "error"),
    [
        ([[1.0]], TypeError),
        (torch.ones(3), ValueError),
        *(
            (torch.ones(3, 3, dtype=each), TypeError)
            for each in (torch.float64, torch.complex64, torch.int32)
        ),
    ],
)
def test_a_bad_matrix(k, a, error):
    for op in (k.geqrf, k.qr):
        with pytest.raises(error, match=r"^a must"):
            op(a)


def test_a_bad_mode(k):
    with pytest.raises(ValueError, match=r"^mode must be one of"):
        k.qr(torch.ones(3, 3), "full")


def derivatives(qr, a, seeds, outputs):
    """Of the first order, and of the second along the first."""
    a = a.detach().requires_grad_()
    factors = qr(a)
    loss = sum((factors[index] * seeds[index].to(a.dtype)).sum() for index in outputs)
    [first] = torch.autograd.grad(loss, a, create_graph=True)
    return first, *torch.autograd.grad(first.square().sum(), a)


@pytest.mark.parametrize("outputs", [(0, 1), (0,), (1,)])
@pytest.mark.parametrize(
    ("shape", "mode"),
    [((45, 34), "reduced"), ((9, 9), "reduced"), ((5, 12), "reduced"), ((5, 12), "complete")],
)
def test_gradients(k, device, shape, mode, outputs):
    a = torch.randn(2, *shape, device=device) + 6 * torch.eye(*shape, device=device)
    seeds = [torch.randn_like(each) for each in torch.linalg.qr(a, mode)]
    ours = derivatives(lambda x: k.qr(x, mode), a, seeds, outputs)
    exact = derivatives(lambda x: torch.linalg.qr(x, mode), a.double(), seeds, outputs)
    for got, expected in zip(ours, exact, strict=True):
        assert (got - expected).norm() <= 1e-5 * expected.norm()


def test_the_gradient_does_not_factor_again_and_has_the_dtype_of_the_input(k, device, monkeypatch):
    a = torch.randn(12, 5, device=device, dtype=torch.bfloat16, requires_grad=True)
    r = k.qr(a).R
    monkeypatch.delattr(torch.linalg, "qr")
    (r.square().sum() / 2).backward()  # |R| is |A|
    torch.testing.assert_close(a.grad, a.detach())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda k, a: k.geqrf(a).a, "geqrf has no gradient"),
        (lambda k, a: k.qr(a, "r").R, "mode='r'"),
        (lambda k, a: k.qr(a, "complete").R, "mode='complete'"),
    ],
)
def test_where_there_is_no_gradient(k, device, call, message):
    result = call(k, torch.randn(6, 4, device=device, requires_grad=True))
    with pytest.raises(RuntimeError, match=message):
        result.sum().backward()


def test_forward_mode_is_pytorchs(k):
    with forward_ad.dual_level():
        a = forward_ad.make_dual(torch.randn(4, 4), torch.randn(4, 4))
        ours, stock = (forward_ad.unpack_dual(qr(a).R).tangent for qr in (k.qr, torch.linalg.qr))
    torch.testing.assert_close(ours, stock)


@pytest.mark.parametrize("shape", [(2, 7, 4), (4, 7)])
def test_opcheck(k, device, shape):
    a = torch.randn(shape, device=device)
    torch.library.opcheck(k._ops.ops.geqrf.default, (a.half(), 0))
    for mode in range(len(MODES)):
        torch.library.opcheck(k._ops.ops.qr.default, (a.clone().requires_grad_(mode == 0), mode, 0))


def test_compile(k, device):
    def model(a):
        q, r = k.qr(a)
        return q.sum() + r.square().sum() + k.geqrf(a.detach()).tau.sum() + k.qr(a.detach(), "r").R.sum()

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for shape in ((2, 9, 5), (3, 8, 6), (3, 4, 7)):
        a = torch.randn(shape, device=device, requires_grad=True)
        results = [(loss, *torch.autograd.grad(loss, a)) for loss in (compiled(a), model(a))]
        torch.testing.assert_close(*results)


def test_a_gpu_without_the_path_gets_pytorchs_result(k, device, monkeypatch):
    monkeypatch.setattr(k.dispatch.paths, "takes", lambda *_: False)
    for name in ("geqrf_op", "qr_op"):
        monkeypatch.setattr(k.ops.qr, name, SimpleNamespace(reference=getattr(k.ops.qr, name).reference))
    a = torch.randn(2, 7, 4, device=device, dtype=torch.float16)
    expected = (*torch.geqrf(a.float()), *torch.linalg.qr(a.float(), "complete"))
    torch.testing.assert_close((*k.geqrf(a), *k.qr(a, "complete")), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("major", "shape", "is_routed"),
    [
        (9, (2, 4096, 4096), False),
        (9, (65536, 64), False),
        (9, (64, 2**20), False),
        (9, (2**20, 32), True),
        (9, (3, 9000, 9000), True),
        (9, (2, 2, 9000, 9000), False),
        (8, (512, 4096), False),
        (8, (2, 4096, 4096), True),
        (8, (8, 2048, 2048), False),
    ],
)
def test_which_shapes_a_gpu_leaves_to_pytorch(k, monkeypatch, major, shape, is_routed):
    monkeypatch.setattr(k.dispatch.paths, "major", lambda gpu: major)
    assert k.dispatch.rules.is_qr_faster_in_pytorch(torch.empty(shape, device="meta")) == is_routed


def plan(k, arch, batch, rows, columns, q_columns=0):
    return k._ops.ops.qr_plan(batch, rows, columns, q_columns, arch, GPUS[arch][1])


@pytest.mark.parametrize("arch", GPUS)
def test_plans_fit_the_shared_memory_and_twice_the_input(k, arch):
    sides = (1, 2, 31, 33, 64, 65, 257, 300, 513, 4096, 4097, 100_000)
    for batch, rows, columns in itertools.product((1, 3, 1000), sides, sides):
        for q_columns in (0, min(rows, columns), rows):
            _, _, shared_bytes, workspace = plan(k, arch, batch, rows, columns, q_columns)
            assert shared_bytes <= GPUS[arch][0] * 1024
            assert workspace <= rows * columns  # `qr` adds the packed factors


def test_hopper_holds_every_target_shape_on_the_chip_with_two_blocks_on_an_sm(k):
    shapes = [(20, 32), (40, 128), (40, 352), (640, 512), (60, 1024), (2, 4096)]
    tall_panels, methods, shared_bytes, _ = zip(*(plan(k, 90, b, n, n) for b, n in shapes), strict=True)
    assert methods == (SMALL, ONE_LAUNCH, STEPS, ONE_LAUNCH, STEPS, STEPS)
    assert not any(tall_panels)
    assert 2 * (max(shared_bytes) + 1024) <= 228 * 1024


@pytest.mark.parametrize(("arch", "rows"), [(75, 256), (86, 512), (90, 4096)])
def test_only_the_panels_that_are_too_tall_leave_the_chip(k, arch, rows):
    assert [plan(k, arch, 1, rows + more, 200)[0] for more in (0, 1, 33, 1000)] == [0, 1, 2, 7]
