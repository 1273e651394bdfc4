import torch
from kernel_checks import DEVICE, random
from small_models import remedied


class Scales(torch.nn.Module):
    def __init__(self, bumps=False):
        super().__init__()
        self.weights, self.bumps = torch.nn.ParameterList(random(8).half() for _ in range(3)), bumps

    def forward(self, x):
        for weight in self.weights:
            weight.add_(1) if self.bumps else None
            x = x * (1 + weight.float())
        return x


@torch.no_grad()
def test_it_follows_the_weights():
    forward, _ = remedied(model := Scales(), ["batched-weights"])
    for _ in range(2):
        assert torch.equal(model(x := random(2, 8)), forward.original(x))
        model.weights[1].data.mul_(2)
    assert forward.remedies[0].summary()


def test_weights_that_train_or_are_written_to_are_left_alone():
    for bumps in False, True:
        forward, _ = remedied(model := Scales(bumps), ["batched-weights"])
        with torch.set_grad_enabled(not bumps):
            model(torch.ones(8, device=DEVICE))
        assert not forward.remedies[0].summary()


class Renormalized(torch.nn.ModuleList):
    def forward(self, x):
        for norm in self:
            x = norm(x) * (norm.running_var + 1e-5)
        return x


@torch.no_grad()
def test_running_statistics_are_read_after_their_update():
    model, eager = (Renormalized(torch.nn.BatchNorm1d(8) for _ in range(3)).to(DEVICE) for _ in range(2))
    remedied(model, ["batched-weights"])
    torch.testing.assert_close(model(x := 3 * torch.randn(4, 8, device=DEVICE)), eager(x))


class Decays(Scales):
    def forward(self, x):
        with torch.autocast(DEVICE, torch.float16):
            return [x * weight.exp() for weight in self.weights]


@torch.no_grad()
def test_what_autocast_widens_stays_under_it():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("exp", lambda x: torch.e ** x.float(), "AutocastCPU")  # as on a GPU
        forward, _ = remedied(model := Decays(), ["batched-weights"])
        torch.testing.assert_close(model(x := random(2, 8).half()), forward.original(x))
