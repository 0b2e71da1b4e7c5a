"""Collected by a pytest that itself runs under samedevice, on three T4s."""

import random
import re
import traceback

import pytest
import torch
from torch import nn
from torch.nn import functional as F

DEVICES = ["cpu", "cuda:0", "cuda:1", "cuda:2"]
SAMPLERS = {
    "rand": lambda: torch.rand(9, device="cuda:1"),
    "randn_like": lambda: torch.randn_like(torch.ones(9, device="cuda:1")),
    "randint": lambda: torch.randint(1000, (9,), device="cuda:1"),
    "randperm": lambda: torch.randperm(20, device="cuda:1"),
    "normal": lambda: torch.normal(torch.zeros(9, device="cuda:1"), 1.0),
    "normal of numbers": lambda: torch.normal(0.0, 1.0, (9,), device="cuda:1"),
    "dropout": lambda: F.dropout(torch.ones(50, device="cuda:1")),
    "dropout2d": lambda: F.dropout2d(torch.ones(1, 50, 1, 1, device="cuda:1")),
    "attention": lambda: F.scaled_dot_product_attention(*[torch.ones(1, 1, 9, 9, device="cuda:1")] * 3, dropout_p=0.5),
    "multinomial": lambda: torch.ones(50, device="cuda:1").multinomial(9),
    "bernoulli": lambda: torch.full((50,), 0.5, device="cuda:1").bernoulli(),
    "poisson": lambda: torch.poisson(torch.full((50,), 4.0, device="cuda:1")),
    "gamma": lambda: torch.distributions.Gamma(torch.ones(9, device="cuda:1"), 1.0).sample(),
    "gumbel": lambda: F.gumbel_softmax(torch.ones(9, device="cuda:1")),
    "rrelu": lambda: F.rrelu(-torch.ones(9, device="cuda:1"), training=True),
    "init": lambda: nn.Linear(3, 3, device="cuda:1").weight,
    "truncated init": lambda: nn.init.trunc_normal_(torch.empty(9, device="cuda:1")),
    "rnn": lambda: nn.LSTM(2, 9, 2, dropout=0.5, device="cuda:1")(torch.ones(2, 2, device="cuda:1"))[0],
}


def test_card():
    assert (torch.cuda.device_count(), torch.accelerator.device_count()) == (3, 3)
    assert (torch.cuda.get_device_name(2), torch.cuda.get_device_capability()) == ("Tesla T4", (7, 5))
    assert not torch.cuda.is_bf16_supported(including_emulation=False)
    assert torch.version.cuda and torch.backends.cudnn.version() and torch.backends.cuda.is_built()
    assert torch.accelerator.current_accelerator() == torch.device("cuda")
    assert torch.device(1) == torch.device("cuda:1")


def test_repr():
    assert repr(torch.ones(2, device=1)) == "tensor([1., 1.], device='cuda:1')"
    moved = torch.ones((), requires_grad=True).cuda()
    assert repr(moved) == "tensor(1., device='cuda:0', grad_fn=<ToCopyBackward0>)"
    assert f"{moved:.1f}" == "1.0"
    assert torch.ones(1, device=2).half().type() == "torch.cuda.HalfTensor"


@pytest.mark.parametrize("name", SAMPLERS)
def test_each_gpu_has_its_own_random_stream(name):
    torch.manual_seed(1)
    others = torch.get_rng_state(), torch.cuda.get_rng_state(0)
    first, second = SAMPLERS[name](), SAMPLERS[name]()
    assert not torch.equal(first, second)
    assert torch.equal(others[0], torch.get_rng_state()) and torch.equal(others[1], torch.cuda.get_rng_state(0))
    torch.manual_seed(1)
    assert torch.equal(first, SAMPLERS[name]())


@pytest.mark.parametrize("scale", [None, 0.3])
@pytest.mark.parametrize("is_causal", [False, True])
def test_the_quick_path_of_attention_gives_what_the_general_one_does(is_causal, scale):
    inputs = torch.randn(3, 2, 2, 5, 8, device="cuda:1", requires_grad=True)

    def attend(*args, **kwargs):
        torch.manual_seed(0)
        result = F.scaled_dot_product_attention(*inputs, *args, scale=scale, **kwargs)
        return result, torch.autograd.grad(result.square().sum(), inputs), torch.rand(1, device="cuda:1")

    torch.testing.assert_close(attend(dropout_p=0.3, is_causal=is_causal), attend(None, 0.3, is_causal))


def test_the_quick_path_of_dropout_draws_what_the_general_one_does():
    signal = torch.rand(7, 9, device=1)
    torch.manual_seed(2)
    quick = [F.dropout(signal, 0.3) for _ in range(2)]
    torch.manual_seed(2)
    torch.testing.assert_close(quick, [torch.dropout(signal, 0.3, True) for _ in range(2)], rtol=0, atol=0)


def test_a_result_that_a_pack_hook_saw_first_is_on_its_operands_gpu():
    weight = torch.ones(2, device=1, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved, lambda saved: saved):
        assert weight.exp().device == weight.device


def test_a_traceback_through_a_python_function_of_torch_shows_it_once():
    with pytest.raises(RuntimeError, match="same device") as caught:
        F.layer_norm(torch.ones(2, device=0), (2,), torch.ones(2, device=1))
    text = "".join(traceback.format_tb(caught.value.__traceback__))
    assert re.findall(r", in (\w+)", text)[1:] == ["layer_norm"]


def test_one_seed_gives_one_result_under_data_parallel():
    def result():
        torch.manual_seed(3)
        model = nn.DataParallel(nn.Sequential(*[nn.Linear(8, 8), nn.Dropout()] * 4).cuda())
        return model(torch.ones(9, 8)).sum().item()

    assert len({result() for _ in range(10)}) == 1


def test_memory_statistics():
    torch.cuda.reset_peak_memory_stats(2)
    before = torch.cuda.memory_allocated(2)
    tensor = torch.empty(1000, device=2)
    view = tensor[:10]
    del tensor
    assert torch.cuda.memory_allocated(2) == before + 4096
    if hasattr(torch.accelerator, "memory_allocated"):
        assert torch.accelerator.memory_allocated(2) == before + 4096
    del view
    assert (torch.cuda.memory_allocated(2), torch.cuda.max_memory_allocated(2)) == (before, before + 4096)
    assert torch.cuda.mem_get_info(2)[1] == 15094 * 2**20
    assert "Allocated memory" in torch.cuda.memory_summary(2)


def test_memory_fraction():
    torch.cuda.set_per_process_memory_fraction(0.001, 2)
    try:
        with pytest.raises(torch.OutOfMemoryError, match=r"GPU 2 .* 15\.09 MiB allowed"):
            torch.empty(2**23, device=2)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, 2)


def test_autocast_reaches_the_ops_inside_composites():
    x = torch.randn(2, 3, 8, device=0)
    with torch.autocast("cuda", torch.bfloat16):
        output, weights = nn.MultiheadAttention(8, 2).cuda()(x, x, x)
        assert (output.dtype, weights.dtype) == (torch.bfloat16, torch.float32)
        assert output.square().dtype == F.interpolate(output, scale_factor=2).dtype == torch.float32
        with torch.autocast("cuda", enabled=False):
            assert (x @ x.mT).dtype == torch.float32


def test_half_precision_rounds_and_overflows():
    x = torch.full((2, 2), 200.0, device=0, dtype=torch.float16)
    assert (x @ x).isinf().all() and (x @ (x / 200)).dtype == torch.float16


def test_deterministic_algorithms():
    x = torch.ones(1, 1, 5, 5, device=0, requires_grad=True)
    torch.use_deterministic_algorithms(True)
    try:
        (x.cumsum(2) @ x).sum().backward()
        pooled = F.adaptive_avg_pool2d(x, 2)
        with pytest.raises(RuntimeError, match="adaptive_avg_pool2d_backward_cuda does not have a deterministic"):
            pooled.sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)


def test_rnn_backward_in_eval_mode_works_without_cudnn():
    rnn = nn.LSTM(2, 2).cuda().eval()
    with torch.backends.cudnn.flags(enabled=False):
        rnn(torch.ones(3, 2, device=0))[0].sum().backward()
    assert rnn.weight_ih_l0.grad.is_cuda


@pytest.mark.parametrize("seed", range(30))
def test_random_graphs_keep_devices_values_and_gradients(seed):
    """Moves, views and sums in any order give the CPU's values, with each gradient beside its tensor."""

    def compute(devices):
        choose = random.Random(seed).choice
        leaves = [torch.arange(4.0).add(index).to(devices[choose(range(4))]).requires_grad_() for index in range(3)]
        values = list(leaves)
        for _ in range(8):
            one, other, device = choose(values), choose(values), devices[choose(range(4))]
            join = choose([torch.add, torch.mul, lambda a, b: torch.cat([a, b])[2:6], lambda a, b: a.view_as(b)])
            values.append(join(one.to(device), other.to(device)))
            assert values[-1].device == torch.device(device)
        sum(value.sum().cpu() for value in values).backward()
        assert [leaf.grad.device for leaf in leaves] == [leaf.device for leaf in leaves]
        return [leaf.grad.tolist() for leaf in leaves]

    assert compute(DEVICES) == compute(["cpu"] * 4)


@pytest.mark.parametrize("source", DEVICES)
@pytest.mark.parametrize("target", DEVICES)
def test_a_move_shares_no_memory(source, target):
    original = torch.zeros(3, device=source)
    original.to(target).add_(1)
    assert (original.device, original.sum().item()) == (torch.device(source), 3 * (source == target))


@pytest.mark.skipif("dtype" not in torch.ops.aten.mm.overloads(), reason="this torch has no out_dtype")
@pytest.mark.parametrize("product", [torch.mm, torch.bmm, torch.addmm, torch.baddbmm], ids=lambda f: f.__name__)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_products_with_out_dtype(product, dtype):
    factor = torch.randn((2, 9, 9) if product.__name__.startswith("b") else (9, 9), device=1).to(dtype)
    total = torch.ones_like(factor, dtype=torch.float32)
    addends = [total] if "add" in product.__name__ else []
    expected = product(*addends, factor.float(), factor.float())
    with torch.autocast("cuda"):
        torch.testing.assert_close(product(*addends, factor, factor, out_dtype=torch.float32), expected)
    assert product(*addends, factor, factor, out_dtype=torch.float32, out=total) is total
    torch.testing.assert_close(total, expected)
    with pytest.raises(RuntimeError, match="same device"):
        product(*addends, factor, factor, out_dtype=torch.float32, out=total.cpu())
    with pytest.raises(RuntimeError, match="out_dtype must be the same as input dtype"):
        product(*addends, factor, factor, out_dtype=torch.float16)
    with pytest.raises(NotImplementedError, match="'CPU' backend"):
        product(*(tensor.cpu() for tensor in (*addends, factor, factor)), out_dtype=torch.float32)


def test_splitting_into_a_saved_tensor_does_not_count_as_modifying_it():
    parts = [torch.empty(2, device=0) for _ in range(2)]
    torch.split_with_sizes_copy(torch.arange(4.0, device=0), [2, 2], out=parts)
    assert ([part._version for part in parts], parts[1].tolist()) == ([0, 0], [2, 3])
