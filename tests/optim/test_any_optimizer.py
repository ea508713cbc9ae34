"""Optimizers that look at whole tensors train as on one device, and every optimizer's state is one device's."""

import collections
import copy
import inspect
import io

import pytest
import torch
import torch.distributed as dist
import transformers
from scripts import IDS, STAGE_3, X, in_settings, llama, mlp, parallel, require_right, seeded, step, weights
from torch.optim import Optimizer

import autotp
from autotp.optim import whole_matrix
from autotp.optim.trial import Need, need_of


class TrustRatio(Optimizer):
    """As LAMB, it scales by norms. Its step takes no closure, and it counts steps in three places."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr, "steps": 0})
        self.calls = 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        self.state["total"] = self.state.get("total", 0) + 1
        for group in self.param_groups:
            group["steps"] += 1
            assert group["params"][0].device == torch.device("cpu")
            for p in group["params"]:
                if p.grad is not None:
                    rate = group["lr"] / (group["steps"] + self.calls + self.state["total"])
                    p -= rate * p.grad * p.norm() / p.grad.norm()


class Shampoo(Optimizer):
    """Its state has other shapes than the parameters, and is nested."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})

    @torch.no_grad()
    def step(self, closure=None):
        loss = closure() if closure else None
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                grad = p.grad.reshape(len(p), -1)
                sides = self.state[p].setdefault("sides", [torch.eye(size) for size in grad.shape])
                sides[0] += grad @ grad.T
                sides[1] += grad.T @ grad
                p -= group["lr"] * (sides[0].inverse() @ grad @ sides[1].inverse()).view_as(p)
        return loss


class EarlyState(Shampoo):
    def __init__(self, params):
        super().__init__(params)
        for p in self.param_groups[0]["params"]:
            self.state[p]["sides"] = [torch.eye(size) * 2 for size in (len(p), p.shape[1:].numel())]


class ExpectsGradients(Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})

    @torch.no_grad()
    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            p -= 0.01 * p.grad * p.norm() / p.grad.norm()


class Lookahead(Optimizer):
    """It holds another optimizer, knows its parameters by identity, and keeps copies of them outside its state."""

    def __init__(self, params):
        self.inner = torch.optim.Adam(params, 0.01)
        super().__init__(self.inner.param_groups, {})
        self.slow = {p: p.detach().clone() for p in self.param_groups[0]["params"]}
        self.state = self.inner.state

    @torch.no_grad()
    def step(self):
        self.inner.step()
        for p, slow in self.slow.items():
            p.data = slow.lerp_(p, 0.5).clone()


class SignDescent(Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                mean = self.state[p].setdefault("mean", torch.zeros_like(p))
                p.add_(mean.lerp_(p.grad, 0.5).tanh(), alpha=-group["lr"])


class MuonInFloat32(torch.optim.Muon):
    """torch's orthogonalises in bfloat16, where the last bit of a gradient can change the third digit of an update."""

    @torch.no_grad()
    def step(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
            inspect.unwrap(torch.optim.Muon.step)(self)


class GlobalNorm(Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        parameters = self.param_groups[0]["params"]
        total = sum(p.grad.norm() for p in parameters)
        for p in parameters:
            p -= p.grad / total


class SharesItsWork(TrustRatio):
    def step(self):
        super().step()
        dist.all_reduce(torch.ones(1))


def training(make_optimizer, with_closure=False):
    def train(model):
        extra = torch.nn.Parameter(torch.ones(2, 2))
        optimizer = make_optimizer(model, extra)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.5)

        @torch.enable_grad()
        def closure():
            optimizer.zero_grad()
            loss = model(X).square().mean() + extra.square().sum()
            loss.backward()
            return loss.detach()

        losses = []
        for _ in range(4):
            losses.append(optimizer.step(closure) if with_closure else (closure(), optimizer.step())[0])
            scheduler.step()
        state = copy.deepcopy([{**optimizer.state[p]} for p in model.parameters()])
        return losses, weights(model), extra, state, model(X)

    return train


def check_optimizers(options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(whole_matrix, "BUCKET_ELEMENTS", 1)
        for train in (
            training(lambda model, extra: TrustRatio([{"params": model.parameters()}, {"params": [extra]}])),
            training(lambda model, extra: Shampoo([*model.parameters(), extra]), with_closure=True),
            training(lambda model, extra: torch.optim.Adafactor(model.parameters(), foreach=True)),
            training(lambda model, extra: SignDescent(model.parameters())),
            training(lambda model, extra: EarlyState(model.parameters())),
            training(lambda model, extra: ExpectsGradients(model.parameters())),
            training(lambda model, extra: Lookahead(model.parameters())),
            training(lambda model, extra: torch.optim.Adagrad(model.parameters(), initial_accumulator_value=0.1)),
        ):
            require_right(train, mlp, options)
    model = parallel(mlp, options)
    assert need_of(SignDescent(model.parameters())) is Need.ELEMENTS
    for cls in (GlobalNorm, SharesItsWork, torch.optim.LBFGS):
        with pytest.raises(autotp.UsageError, match=f"{cls.__name__} makes the update of one tensor depend"):
            step(model, cls(model.parameters()))


@in_settings("tp", "stage 3", slow=("both", "stage 1", "offload"))
def test_any_optimizer_follows_one_process(ranks, world, options):
    ranks(world, check_optimizers, options)


def test_owners_without_zero(ranks):
    ranks(4, check_optimizers, {"tp": 2})


def check_made_before_compiling(options):
    def train(model, options=None):
        optimizer = transformers.Adafactor(model.parameters())
        if options:
            autotp.shard(model, **options)
        return [step(model, optimizer) for _ in range(3)], weights(model)

    torch.testing.assert_close(train(seeded(mlp), options), train(seeded(mlp)))


@in_settings("tp", "stage 3")
def test_an_optimizer_that_was_made_before_compiling(ranks, world, options):
    ranks(world, check_made_before_compiling, options)


def model_and_optimizer(name, options):
    model = seeded(llama) if options is None else parallel(llama, options)
    if name.startswith("Muon"):
        cls = torch.optim.Muon if name == "Muon" else MuonInFloat32
        return model, cls([p for p in model.parameters() if p.ndim == 2], lr=0.002)
    return model, {"Adafactor": torch.optim.Adafactor, "Shampoo": Shampoo}[name](model.parameters())


def train(model, optimizer, steps):
    losses = []
    for number in steps:
        model.zero_grad()
        loss = model(IDS + number, labels=IDS + number).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def train_and_save(name, options, path):
    model, optimizer = model_and_optimizer(name, options)
    losses = train(model, optimizer, range(10))
    autotp.save(path, model, optimizer)
    held = sum(value.numel() for state in optimizer.state.shards.values() for value in tensors_of(state))
    return losses, held


def tensors_of(state):
    return [value for value in state.values() if isinstance(value, torch.Tensor)]


def resume(name, options, path):
    model, optimizer = model_and_optimizer(name, options)
    autotp.load(path, model, optimizer)
    return train(model, optimizer, range(10, 13)), weights(model)


@pytest.mark.parametrize(
    "name",
    ["Muon", *(pytest.param(name, marks=pytest.mark.slow) for name in ("Adafactor", "Muon in float32", "Shampoo"))],
)
def test_training_and_resuming_on_another_mesh(ranks, tmp_path, name):
    model, optimizer = model_and_optimizer(name, None)
    expected = train(model, optimizer, range(13))
    results = ranks(4, train_and_save, name, {"tp": 2, "zero": STAGE_3}, tmp_path)
    torch.testing.assert_close(results[0][0], expected[:10], rtol=1e-4, atol=0)
    held = [count for _, count in results]
    assert name != "Muon" or max(held) <= 1.3 * sum(held) / 4
    for losses, got in [ranks(3, resume, name, {"zero": STAGE_3}, tmp_path)[2], resume(name, None, tmp_path)]:
        torch.testing.assert_close(losses, expected[10:], rtol=1e-4, atol=0)
        if name != "Muon":  # its weights are compared in float32
            torch.testing.assert_close(got, weights(model), rtol=1e-4, atol=1e-5)


def saved_and_read(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def check_state_dicts(options):
    for cls in (torch.optim.AdamW, autotp.AdamW, torch.optim.Adafactor):

        def resumed(model, scope, cls=cls):
            optimizer = cls(model.parameters(), lr=0.05)
            step(model, optimizer)
            with scope(model):
                saved = saved_and_read(optimizer.state_dict())
            optimizer = cls(model.parameters())
            optimizer.load_state_dict(copy.deepcopy(saved))
            return [step(model, optimizer) for _ in range(3)], saved["state"]

        require_right(lambda model: resumed(model, autotp.whole), mlp, options)
        require_right(lambda model: resumed(model, lambda _: torch.enable_grad()), mlp, options)

    model = parallel(mlp, options)
    optimizer = torch.optim.AdamW(model.parameters())
    step(model, optimizer)
    unmarked = optimizer.state_dict()
    unmarked["state"][0]["exp_avg"] = autotp.get_local_state(optimizer, model[0].weight, "exp_avg")
    with pytest.raises(autotp.UsageError, match="If it is one rank's part"):
        optimizer.load_state_dict(unmarked)


@in_settings("tp", "stage 3")
def test_state_dicts(ranks, world, options):
    ranks(world, check_state_dicts, options)


def check_many_tensor_kernels(options):
    from torch.optim.optimizer import _foreach_supported_types
    from torch.utils._foreach_utils import _has_foreach_support

    model = parallel(mlp, options)
    model(X).sum().backward()
    assert all(type(p) in _foreach_supported_types for p in model.parameters())  # as on a GPU, by default
    assert _has_foreach_support([p.grad for p in model.parameters()], torch.device("cpu"))
    require_right(training(lambda model, _: torch.optim.AdamW(model.parameters(), foreach=True)), mlp, options)
    require_right(training(lambda model, _: torch.optim.AdamW(model.parameters(), fused=True)), mlp, options)


@in_settings("tp", "stage 3")
def test_stock_optimizers_keep_their_many_tensor_kernels(ranks, world, options):
    ranks(world, check_many_tensor_kernels, options)


class Fails(SignDescent):
    fails = False

    def step(self):
        if self.fails:
            raise KeyError
        super().step()


def after_failed_steps(model):
    def closure():
        raise KeyError

    stock = torch.optim.Adam(model.parameters(), 0.1, amsgrad=True)
    optimizer = Fails(model.parameters())
    step(model, optimizer), step(model, stock)
    del stock.state[model[2].bias]["max_exp_avg_sq"]
    optimizer.fails = True
    for failing in (optimizer.step, stock.step, lambda: stock.step(closure)):
        with pytest.raises(KeyError):
            failing()
    optimizer.fails = False
    assert stock.param_groups[0]["params"][0] is model[0].weight
    seen = [list(model[0].weight.shape), model[0].weight.norm(), optimizer.state[model[0].weight]["mean"].sum()]
    return seen, step(model, optimizer), weights(model)


@in_settings("tp", "stage 3")
def test_a_failed_step_leaves_nothing_switched_off(ranks, world, options):
    ranks(world, require_right, after_failed_steps, mlp, options)


def with_many_closures(model):
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

    def closure():
        optimizer.zero_grad()
        loss = model(X).square().mean()
        loss.backward()
        return loss

    return [optimizer.step(closure) for _ in range(2)], weights(model)


@in_settings("stage 0")
def test_weights_that_are_not_split_take_any_optimizer(ranks, world, options):
    ranks(world, require_right, with_many_closures, mlp, options)


def check_other_optimizers():
    class Watched(torch.nn.Parameter):
        calls = 0

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            Watched.calls += 1
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})

    model, other = parallel(mlp, {"tp": 2}), Watched(torch.ones(2))
    step(model, torch.optim.AdamW(model.parameters()))
    optimizer = torch.optim.AdamW([other])
    other.sum().backward()
    for call in (optimizer.step, optimizer.zero_grad):
        before = Watched.calls
        call()
        assert Watched.calls > before
    assert type(optimizer.state) is collections.defaultdict and "zero_grad" not in vars(optimizer)


def test_optimizers_of_other_tensors_stay_as_they_are(ranks):
    ranks(2, check_other_optimizers)
