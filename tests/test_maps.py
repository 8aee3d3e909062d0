"""Each map recovers a transform that is known."""

import pytest
import torch

import stitch_eval as stitch


def fit(method, transform, count=600, width=12, **settings):
    """A map's relative error on fresh points, and the map."""
    generator = torch.Generator().manual_seed(0)
    x, held_x, fresh = (torch.randn(n, width, generator=generator) + 1 for n in (count, 100, 200))
    pairs = stitch.Pairs(x, transform(x), held_x, transform(held_x))
    with torch.no_grad():
        layers = torch.nn.Sequential(*stitch.MAPS[method](pairs, stitch.Args(**settings)))
        return float((layers(fresh) - transform(fresh)).norm() / (transform(fresh) - pairs.y.mean(0)).norm())


def matrix(rows, columns, orthogonal=False):
    values = torch.randn(rows, columns, generator=torch.Generator().manual_seed(1))
    return torch.linalg.svd(values, full_matrices=False)[2] if orthogonal else values


@pytest.mark.parametrize("width", [12, 20])
def test_svd_recovers_a_rotation_even_into_a_wider_latent(width):
    assert fit("svd", lambda x: x @ matrix(12, width, orthogonal=True)) < 1e-4


def test_svd_with_fewer_anchors_than_dimensions_depends_on_nothing_else():
    x, y = matrix(8, 40).chunk(2, dim=1)
    fresh = matrix(30, 20).flip(0)

    def mapped(order):
        with torch.no_grad():
            [layer] = stitch.svd(stitch.Pairs(x[:, order], y, x, y), stitch.Args())
            return layer(fresh[:, order])

    assert torch.allclose(mapped(list(range(20))), mapped(list(range(19, -1, -1))), atol=1e-5)


def test_svd_needs_its_scalings_for_shifts_and_scales():
    def shifted(x):
        return x @ matrix(12, 12, orthogonal=True) + 5

    def scaled(x):
        return x.flip(1) * torch.arange(1, 13) + 5

    assert fit("svd", shifted, svd_scaling="center") < 1e-4 < 0.5 < fit("svd", shifted)
    assert fit("svd", scaled, svd_scaling="standard") < 1e-4 < 0.5 < fit("svd", scaled, svd_scaling="center")


@pytest.mark.parametrize("method", ["ridge", "kernel"])
@pytest.mark.parametrize("width", [5, 30])
def test_an_affine_map_is_recovered(method, width):
    assert fit(method, lambda x: x @ matrix(12, width) - 3, kernel_features=64) < 0.01


def test_only_kernel_recovers_a_bend():
    def bent(x):
        return (x - 1).square() @ matrix(4, 6)

    assert fit("kernel", bent, count=3000, width=4, kernel_features=512) < 0.15 < 0.9 < fit("ridge", bent, width=4)


def test_tuned_brings_the_action_probabilities_closer_than_kernel_does():
    x = torch.randn(6000, 6, generator=torch.Generator().manual_seed(0))
    y = (x[:, :2] + 0.5) ** 3 / 20  # least squares chases the tails, and the controller cares for the sign

    def logits(latents):
        return 100 * latents

    def loss(method):
        pairs = stitch.Pairs(x[:4000], y[:4000], x[4000:5000], y[4000:5000], logits)
        with torch.no_grad():
            mapped = torch.nn.Sequential(*stitch.MAPS[method](pairs, stitch.Args(kernel_features=64)))(x[5000:])
            return float(torch.nn.functional.cross_entropy(logits(mapped), logits(y[5000:]).softmax(1)))

    assert loss("tuned") < 0.8 * loss("kernel")


def test_the_penalty_rescues_as_many_noisy_anchors_as_dimensions(monkeypatch):
    def noisy(x):
        return x[:, :3] + 0.5 * torch.randn(len(x), 3, generator=torch.Generator().manual_seed(len(x)))

    chosen = fit("ridge", noisy, count=60, width=60)
    monkeypatch.setattr(stitch, "PENALTIES", stitch.PENALTIES[:1])
    assert chosen < 0.9 < 1.5 < fit("ridge", noisy, count=60, width=60)


@pytest.mark.parametrize("method", stitch.MAPS)
def test_dead_units_and_fewer_anchors_than_dimensions(method):
    generator = torch.Generator().manual_seed(0)
    causes = torch.randn(60, 3, generator=generator)
    x = torch.nn.functional.pad(causes @ matrix(3, 80, orthogonal=True), (0, 20))
    y = torch.nn.functional.pad(causes @ matrix(3, 50, orthogonal=True), (4, 0))
    with torch.no_grad():
        layers = stitch.MAPS[method](stitch.Pairs(x[:30], y[:30], x[30:45], y[30:45]), stitch.Args())
        assert (torch.nn.Sequential(*layers)(x[45:]) - y[45:]).norm() < 0.2 * y[45:].norm()


def test_cka_is_one_for_a_rotation_and_small_for_strangers():
    x, y = matrix(500, 16).chunk(2, dim=1)
    assert stitch.cka(x, 3 * x @ matrix(8, 8, orthogonal=True) + 1) == pytest.approx(1, abs=1e-4)
    assert stitch.cka(x, y) < 0.05


def test_tuned_does_not_depend_on_where_the_latents_lie():
    x = torch.randn(600, 6, generator=torch.Generator().manual_seed(0))
    y = x[:, :2] ** 3 / 20

    @torch.no_grad()
    def mapped(x):
        pairs = stitch.Pairs(x[:400], y[:400], x[400:], y[400:], lambda latents: 100 * latents)
        return torch.nn.Sequential(*stitch.tuned(pairs, stitch.Args(kernel_features=8)))(x)

    assert torch.allclose(mapped(x), mapped(x + 100), atol=2e-3)


def test_unpaired_restores_the_spread_that_wrong_pairs_shrink():
    x = torch.randn(4000, 4, generator=torch.Generator().manual_seed(0))
    y = torch.where(torch.arange(4000)[:, None] % 2 == 0, x, x.roll(2, 0)) + 3  # half of the pairs are wrong
    with torch.no_grad():
        [layer] = stitch.unpaired(stitch.Pairs(x[:3000], y[:3000], x[3000:], y[3000:]), stitch.Args())
        assert (layer(x) - (x + 3)).abs().mean() < 0.1
