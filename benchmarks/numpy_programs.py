"""Twenty ordinary NumPy programs, written with no compiler in mind, and their inputs."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import ndtr

PROGRAMS = {}
rng = np.random.default_rng(0)


def program(inputs):
    def register(function):
        PROGRAMS[function.__name__] = function, inputs
        return function

    return register


def image(*channels):
    return rng.integers(0, 256, (1080, 1920, *channels), np.uint8)


# ---------------------------------------------------------------- finance


@program(lambda: (*rng.uniform(10, 50, (2, 1_000_000)), rng.uniform(0.2, 2, 1_000_000), 0.02, 0.3))
def black_scholes(spot, strike, years, rate, volatility):
    spread = volatility * np.sqrt(years)
    d1 = (np.log(spot / strike) + (rate + volatility**2 / 2) * years) / spread
    discounted = strike * np.exp(-rate * years)
    call = spot * ndtr(d1) - discounted * ndtr(d1 - spread)
    return call, call - spot + discounted


@program(lambda: (rng.standard_normal((10_000, 252)), 100.0, 0.02, 0.3))
def asian_option(shocks, strike, rate, volatility):
    dt = 1 / shocks.shape[1]
    steps = (rate - volatility**2 / 2) * dt + volatility * np.sqrt(dt) * shocks
    paths = 100 * np.exp(np.cumsum(steps, axis=1))
    return np.exp(-rate) * np.maximum(paths.mean(axis=1) - strike, 0).mean()


@program(lambda: (rng.normal(0, 0.01, (2520, 500)),))
def drawdown_and_sharpe(returns):
    wealth = np.cumprod(1 + returns, axis=0)
    drawdown = 1 - wealth / np.maximum.accumulate(wealth, axis=0)
    return drawdown.max(axis=0), np.sqrt(252) * returns.mean(axis=0) / returns.std(axis=0)


@program(lambda: (rng.uniform(90, 110, (100, 2520)),))
def bollinger_bands(prices):
    windows = sliding_window_view(prices, 20, axis=1)
    middle, width = windows.mean(axis=-1), 2 * windows.std(axis=-1)
    return middle - width, middle + width


@program(lambda: (rng.uniform(1, 6, (20_000, 60)), rng.uniform(0.01, 0.08, 20_000)))
def bond_duration(cash_flows, yields):
    years = np.arange(1, cash_flows.shape[1] + 1) / 2
    present = cash_flows * np.exp(-yields[:, None] * years)
    price = present.sum(axis=1)
    return price, (present * years).sum(axis=1) / price


# ---------------------------------------------------------------- stencils


@program(lambda: tuple(rng.random((2, 1000, 1000))))
def jacobi(u, source):
    u = u.copy()
    for _ in range(10):
        around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
        u[1:-1, 1:-1] = 0.25 * (around - source[1:-1, 1:-1])
    return u


@program(lambda: (rng.random((128, 128, 128)),))
def heat_3d(u):
    new, centre = u.copy(), u[1:-1, 1:-1, 1:-1]
    new[1:-1, 1:-1, 1:-1] += 0.1 * (
        (u[2:, 1:-1, 1:-1] - 2 * centre + u[:-2, 1:-1, 1:-1])
        + (u[1:-1, 2:, 1:-1] - 2 * centre + u[1:-1, :-2, 1:-1])
        + (u[1:-1, 1:-1, 2:] - 2 * centre + u[1:-1, 1:-1, :-2])
    )
    return new


@program(lambda: tuple(rng.random((2, 512, 512))))
def gray_scott(u, v):
    def laplacian(z):
        return np.roll(z, 1, 0) + np.roll(z, -1, 0) + np.roll(z, 1, 1) + np.roll(z, -1, 1) - 4 * z

    for _ in range(5):
        reaction = u * v * v
        u = u + 0.16 * laplacian(u) - reaction + 0.035 * (1 - u)
        v = v + 0.08 * laplacian(v) + reaction - 0.1 * v
    return u, v


@program(lambda: (rng.integers(0, 2, (2000, 2000), np.uint8),))
def game_of_life(board):
    shifts = [(i, j) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j]
    neighbours = sum(np.roll(board, shift, (0, 1)) for shift in shifts)
    return ((neighbours == 3) | ((board == 1) & (neighbours == 2))).astype(np.uint8)


@program(lambda: tuple(np.meshgrid(np.linspace(-2, 0.5, 600), np.linspace(-1, 1, 400))))
def mandelbrot(x, y):
    c = x + 1j * y
    z, count = np.zeros_like(c), np.zeros_like(x, dtype=int)
    for _ in range(20):
        inside = z.real**2 + z.imag**2 < 4
        z[inside] = z[inside] ** 2 + c[inside]
        count += inside
    return count


# ---------------------------------------------------------------- clustering


@program(lambda: (rng.standard_normal((20_000, 16)), rng.standard_normal((10, 16))))
def k_means_step(points, centres):
    labels = ((points[:, None] - centres) ** 2).sum(axis=-1).argmin(axis=1)
    return labels, np.stack([points[labels == k].mean(axis=0) for k in range(len(centres))])


@program(lambda: (rng.standard_normal((1500, 3)),))
def neighbour_counts(points):
    distances = np.linalg.norm(points[:, None] - points[None], axis=-1)
    return (distances < 0.3).sum(axis=1)


@program(
    lambda: (rng.standard_normal((50_000, 4)), rng.standard_normal((8, 4)), 1 + rng.random((8, 4)))
)
def gaussian_mixture_step(points, means, variances):
    log_density = -0.5 * ((points[:, None] - means) ** 2 / variances + np.log(variances)).sum(-1)
    shares = np.exp(log_density - log_density.max(axis=1, keepdims=True))
    shares /= shares.sum(axis=1, keepdims=True)
    return shares.mean(axis=0), shares.T @ points / shares.sum(axis=0)[:, None]


@program(lambda: (rng.standard_normal((1500, 2)), 0.5))
def mean_shift_step(points, bandwidth):
    squared = ((points[:, None] - points[None]) ** 2).sum(axis=-1)
    weights = np.exp(-squared / (2 * bandwidth**2))
    return weights @ points / weights.sum(axis=1, keepdims=True)


@program(lambda: (rng.uniform(-80, 80, (5000, 2)), rng.uniform(-80, 80, (200, 2))))
def nearest_city(places, cities):
    (lat, lon), (city_lat, city_lon) = np.radians(places).T[..., None], np.radians(cities).T
    chord = np.sin((city_lat - lat) / 2) ** 2
    chord += np.cos(lat) * np.cos(city_lat) * np.sin((city_lon - lon) / 2) ** 2
    distances = 2 * 6371 * np.arcsin(np.sqrt(chord))
    return distances.argmin(axis=1), distances.min(axis=1)


# ---------------------------------------------------------------- image filters


@program(lambda: (image().astype(np.float32),))
def sobel(picture):
    p = np.pad(picture, 1, mode="edge")
    across, down = p[:, 2:] - p[:, :-2], p[2:] - p[:-2]
    gx = across[:-2] + 2 * across[1:-1] + across[2:]
    gy = down[:, :-2] + 2 * down[:, 1:-1] + down[:, 2:]
    return np.sqrt(gx**2 + gy**2)


@program(lambda: (image().astype(np.float32),))
def gaussian_blur(picture):
    taps = np.exp(-0.5 * (np.arange(-3, 4, dtype=np.float32) / 1.5) ** 2)
    taps /= taps.sum()
    (rows, columns), p = picture.shape, np.pad(picture, 3, mode="reflect")
    p = sum(tap * p[:, n : n + columns] for n, tap in enumerate(taps))
    return sum(tap * p[n : n + rows] for n, tap in enumerate(taps))


@program(lambda: (image(3),))
def luminance(rgb):
    x = rgb.astype(np.float32) / 255
    linear = np.where(x <= 0.04045, x / 12.92, ((x + 0.055) / 1.055) ** 2.4)
    return 0.2126 * linear[..., 0] + 0.7152 * linear[..., 1] + 0.0722 * linear[..., 2]


@program(lambda: (image()[:720, :1280] / np.float32(255),))
def bilateral_filter(picture):
    (rows, columns), p = picture.shape, np.pad(picture, 2, mode="edge")
    total, weights = np.zeros_like(picture), np.zeros_like(picture)
    for i in range(5):
        for j in range(5):
            other = p[i : i + rows, j : j + columns]
            weight = np.exp(-((i - 2) ** 2 + (j - 2) ** 2) / 4 - (other - picture) ** 2 / 0.02)
            total += weight * other
            weights += weight
    return total / weights


@program(lambda: (image(),))
def equalise_histogram(picture):
    cumulative = np.bincount(picture.ravel(), minlength=256).cumsum()
    table = (255 * cumulative / cumulative[-1]).astype(np.uint8)
    return table[picture]
