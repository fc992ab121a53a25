import copy
import io
import math

import numpy as np
import pytest
import torch as th

from sb3_polyak.optim import SPS, TwinPolyak

GENERATOR = th.Generator().manual_seed(0)
INPUTS = th.randn(64, 5, generator=GENERATOR, dtype=th.float64)
TARGETS = INPUTS @ th.arange(5.0, dtype=th.float64)


def make_parameter(*values):
    return th.tensor(values, dtype=th.float64, requires_grad=True)


def make_closure(compute_loss):
    def closure():
        loss = compute_loss()
        loss.backward()
        return loss

    return closure


def compute_mse(x, indices=slice(None)):
    return (INPUTS[indices] @ x - TARGETS[indices]).square().mean()


def run_steps(optimizer, compute_loss, n_steps):
    return [optimizer.step(make_closure(compute_loss)).item() for _ in range(n_steps)]


def get_twin(optimizer, parameter):
    return optimizer.state[parameter]["twin"]


@pytest.mark.parametrize(("c", "bound"), [(1.0, None), (0.4, None), (1.0, 0.02)])
def test_lock_step_with_section_4_2(c, bound):
    x = make_parameter(1, 1, 1, 1, 1)
    optimizer = TwinPolyak([x], c=c, max_step_size=bound)
    run_steps(optimizer, lambda: compute_mse(x), 1)
    twins = [x.detach().numpy().copy(), get_twin(optimizer, x).numpy().copy()]
    rng, n_swaps = np.random.default_rng(0), 0
    for _ in range(30):
        indices = rng.integers(64, size=(2, 4))
        errors = [INPUTS[i].numpy() @ twin - TARGETS[i].numpy() for twin, i in zip(twins, indices, strict=True)]
        losses = [np.mean(error**2) for error in errors]
        worse = int(np.argmax(losses))
        gradient = 2 * errors[worse] @ INPUTS[indices[worse]].numpy() / 4
        size = min(np.ptp(losses) / (c * gradient @ gradient), bound or math.inf)
        twins, n_swaps = [twins[1 - worse], twins[worse] - size * gradient], n_swaps + (worse == 0)

        batches = iter(indices)
        [loss] = run_steps(optimizer, lambda batches=batches: compute_mse(x, next(batches)), 1)
        assert next(batches, None) is None
        assert (loss, optimizer.param_groups[0]["step_size"]) == pytest.approx((min(losses), size))
        assert np.array([x.detach().numpy(), get_twin(optimizer, x).numpy()]) == pytest.approx(np.array(twins))
    assert 5 < n_swaps < 25


@pytest.mark.parametrize("scale", [1e-6, 1e6])
@pytest.mark.parametrize("batches", ["whole", "shared", "own"])
def test_defaults_converge_for_any_batch_sampling(batches, scale):
    x, rng = make_parameter(0, 0, 0, 0, 0), np.random.default_rng(0)
    optimizer = TwinPolyak([x])
    for _ in range(200):
        shared = slice(None) if batches == "whole" else rng.integers(64, size=16)
        indices = iter([rng.integers(64, size=16) if batches == "own" else shared for _ in range(2)])
        run_steps(optimizer, lambda indices=indices: scale * compute_mse(x, next(indices)), 1)
    assert x.tolist() == pytest.approx([0, 1, 2, 3, 4], abs=0.01)


def test_at_the_papers_c_the_twins_stall_without_noise():
    x = make_parameter(0, 0, 0, 0, 0)
    losses = run_steps(TwinPolyak([x], c=1), lambda: compute_mse(x), 50)
    assert losses[-1] > 0.99 * losses[0]


def test_on_a_fixed_loss_the_model_never_gets_worse_and_keeps_its_own_gradient():
    with th.random.fork_rng():
        th.manual_seed(0)
        model = th.nn.Sequential(th.nn.Linear(5, 8), th.nn.Tanh(), th.nn.Linear(8, 1)).double()

    def compute_loss():
        return (model(INPUTS)[:, 0] - TARGETS.sin()).square().mean()

    optimizer = TwinPolyak(model.parameters())

    def closure():
        optimizer.zero_grad(set_to_none=False)
        return make_closure(compute_loss)()

    losses = [optimizer.step(closure).item() for _ in range(100)]
    assert losses == sorted(losses, reverse=True) and losses[-1] < 0.9 * losses[0]
    assert compute_loss().item() == losses[-1]
    for parameter, gradient in zip(
        model.parameters(), th.autograd.grad(compute_loss(), model.parameters()), strict=True
    ):
        assert th.equal(parameter.grad, gradient)


def test_sps_solves_an_isotropic_quadratic_in_one_step_and_takes_no_step_below_the_optimum():
    x = make_parameter(3, -4)
    optimizer = SPS([x], optimal_loss=7, c=0.5)
    assert run_steps(optimizer, lambda: 7 + 5 * x.square().sum(), 1) == [132]
    assert x.tolist() == pytest.approx([0, 0])
    before = x.tolist()
    run_steps(optimizer, x.sum, 1)
    assert x.tolist() == before


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_default_sps_converges_where_the_plain_rule_diverges(scale):
    def compute_loss():
        return scale * (0.01 + compute_mse(x))  # It never reaches `optimal_loss`

    x = make_parameter(0, 0, 0, 0, 0)
    losses = run_steps(SPS([x]), compute_loss, 40)
    assert losses == sorted(losses, reverse=True) and losses[-1] < 0.0101 * scale
    x = make_parameter(0, 1, 2, 3, 4.00001)
    before, after = run_steps(SPS([x]), compute_loss, 2)
    assert after <= before
    before, after = run_steps(SPS([x], max_step_size=None), compute_loss, 2)
    assert after > 1000 * before


def test_sps_bounds_trial_steps_and_reverts_an_interrupted_one():
    x, visited = make_parameter(3, 4), []

    def compute_loss():
        visited.append(x.tolist())
        if len(visited) == 2:
            raise KeyboardInterrupt
        return 1 + 1e-9 * x[0]

    with pytest.raises(KeyboardInterrupt):
        run_steps(SPS([x]), compute_loss, 1)
    assert visited[1] == pytest.approx([-2, 4]) and x.tolist() == [3, 4]


@pytest.mark.parametrize("rounded", ["parameters", "loss"])
@pytest.mark.parametrize("start", [-3.0, 1.0, 10.0])
def test_twins_learn_in_bfloat16(rounded, start):
    x = th.full((5,), start, dtype=th.bfloat16 if rounded == "parameters" else th.float32, requires_grad=True)
    inputs, targets = INPUTS.bfloat16(), TARGETS.bfloat16()
    run_steps(TwinPolyak([x]), lambda: (inputs @ x.bfloat16() - targets).square().mean(), 100)
    assert x.tolist() == pytest.approx([0, 1, 2, 3, 4], abs=0.05)


def test_groups_share_the_gap_and_the_norm_and_keep_their_own_settings():
    x, y, z = make_parameter(3), make_parameter(4), make_parameter(12)
    groups = [{"params": [x]}, {"params": [y], "c": 2}, {"params": [z], "max_step_size": 0.01}]
    run_steps(SPS(groups, max_step_size=None), lambda: (x**2 + y**2 + z**2).sum(), 1)
    assert [x.item(), y.item(), z.item()] == pytest.approx([3 - 6 / 4, 4 - 8 / 8, 12 - 24 * 0.01])


def test_frozen_and_unused_parameters_stay_and_a_new_group_learns():
    x, late, frozen, unused = (
        make_parameter(1),
        make_parameter(1),
        make_parameter(1).requires_grad_(False),
        make_parameter(1),
    )
    optimizer = TwinPolyak([frozen, unused, x])
    run_steps(optimizer, lambda: ((x - 3) ** 2 * frozen).sum(), 3)
    optimizer.add_param_group({"params": [late]})
    run_steps(optimizer, lambda: ((x - 3) ** 2 * frozen + (late + 2) ** 2).sum(), 100)
    assert [x.item(), late.item()] == pytest.approx([3, -2], abs=1e-3)
    assert frozen.item() == unused.item() == 1


def test_sparse_gradients():
    table = th.nn.Embedding.from_pretrained(th.zeros(4, 1), freeze=False, sparse=True)
    run_steps(TwinPolyak(table.parameters()), lambda: (table(th.tensor([1, 1, 3])) - 2).square().sum(), 100)
    assert table.weight[:, 0].tolist() == pytest.approx([0, 2, 0, 2], abs=1e-3)


def test_saved_state_resumes_exactly():
    x = make_parameter(1, 1, 1, 1, 1)
    optimizer = TwinPolyak([x], c=0.3, max_step_size=0.1)
    run_steps(optimizer, lambda: compute_mse(x), 7)
    file, y = io.BytesIO(), copy.deepcopy(x)
    th.save(optimizer.state_dict(), file)
    resumed = TwinPolyak([y])
    resumed.load_state_dict(th.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert run_steps(resumed, lambda: compute_mse(y), 20) == run_steps(optimizer, lambda: compute_mse(x), 20)


def test_tie_takes_no_step_and_restarts_the_twin():
    x = make_parameter(1)
    optimizer = TwinPolyak([x])
    optimizer.state[x]["twin"] = -x.detach()
    run_steps(optimizer, lambda: x.square().sum(), 1)
    assert (x.item(), get_twin(optimizer, x).item()) == (1, -1)
    assert run_steps(optimizer, lambda: x.square().sum(), 50)[-1] < 1e-6


def test_diverged_twin_restarts():
    x = make_parameter(2)
    optimizer = TwinPolyak([x])
    optimizer.state[x]["twin"] = -x.detach()
    run_steps(optimizer, lambda: (x - x.log()).sum(), 100)
    assert x.item() == pytest.approx(1, abs=1e-3)


def test_interrupted_step_leaves_both_twins_unchanged():
    x = make_parameter(1, 1, 1, 1, 1)
    optimizer = TwinPolyak([x])
    run_steps(optimizer, lambda: compute_mse(x), 3)
    before, batches = (x.tolist(), get_twin(optimizer, x).tolist()), iter([slice(None)])
    with pytest.raises(StopIteration):
        run_steps(optimizer, lambda: compute_mse(x, next(batches)), 1)
    assert (x.tolist(), get_twin(optimizer, x).tolist()) == before


@pytest.mark.parametrize("optimizer_class", [SPS, TwinPolyak])
def test_invalid_input_is_named_and_changes_nothing(optimizer_class):
    x = make_parameter(1)
    for group in [{"c": 0}, {"c": math.nan}, {"c": "1"}, {"max_step_size": -1}, {"max_step_size": "big"}]:
        with pytest.raises(ValueError, match=f"`{min(group)}` must be"):
            optimizer_class([x], **group)
    with pytest.raises(ValueError, match="no learning rate"):
        optimizer_class([{"params": [x], "lr": 0.1}])
    optimizer = optimizer_class([x])
    with pytest.raises(TypeError, match="needs a closure"):
        optimizer.step()
    for closure in [x.sum, lambda: x.sum().backward()]:
        with pytest.raises(ValueError, match="must call backward"):
            optimizer.step(closure)
    with pytest.raises(ValueError, match="NaN or infinite"):
        run_steps(optimizer, lambda: (-x).sqrt().sum(), 1)
    assert x.item() == 1


def test_optimal_loss_must_be_finite_and_shared():
    with pytest.raises(ValueError, match="optimal_loss"):
        SPS([{"params": [make_parameter(1)]}, {"params": [make_parameter(1)], "optimal_loss": 1}])
    with pytest.raises(ValueError, match="`optimal_loss` must be a finite number"):
        SPS([make_parameter(1)], optimal_loss=-math.inf)
