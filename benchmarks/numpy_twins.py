"""The workloads of workloads.py again, in NumPy. `TWINS` maps each JAX function to its twin.

NumPy's `@` of two bf16 is an f32, so a product is rounded back where JAX's would be.
"""

from __future__ import annotations

import math

import numpy as np
import workloads
from optree import tree_map
from scipy.special import expit
from workloads import HEAD_DIM, HEAT_STEPS, LEARNING_RATE, MASKED, NORM_EPS, QUANT_GROUP

import xlapy

F32 = np.float32


def gelu(x):
    return x * (0.5 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x)))))


def relu(x):
    return np.maximum(x, 0)


def shifted(x):
    return x - xlapy.stop_gradient(x.max(-1, keepdims=True))


def bias_gelu(x, bias):
    return gelu(x.astype(F32) + bias.astype(F32)).astype(x.dtype)


def softmax(x):
    weights = np.exp(shifted(x.astype(F32)))
    return (weights / weights.sum(-1, keepdims=True)).astype(x.dtype)


def layernorm(x, gain, bias):
    wide = x.astype(F32)
    centred = wide - wide.mean(-1, keepdims=True)
    variance = (centred * centred).mean(-1, keepdims=True)
    return (centred * (variance + NORM_EPS) ** -0.5 * gain + bias).astype(x.dtype)


def layernorm_fwd_bwd(x, gain, bias, dy):
    def weighted(*arguments):
        y = layernorm(*arguments)
        return (y * dy).sum(), y

    gradients, y = xlapy.grad(weighted, (0, 1, 2), has_aux=True)(x, gain, bias)
    return y, *gradients


def residual_rmsnorm(x, residual, gain):
    total = x + residual
    wide = total.astype(F32)
    scale = ((wide * wide).mean(-1, keepdims=True) + NORM_EPS) ** -0.5
    return total, (wide * scale * gain).astype(x.dtype)


def column_sum(x):
    return x.sum(0, dtype=F32)


def transpose_add(x, y):
    return relu(2 * x.T + y)


def rope(x, cos, sin):
    first, second = np.split(x.astype(F32), 2, axis=-1)
    cos, sin = cos[:, None], sin[:, None]
    halves = [first * cos - second * sin, second * cos + first * sin]
    return np.concatenate(halves, axis=-1).astype(x.dtype)


def cross_entropy(logits, labels):
    x = shifted(logits.astype(F32))
    log_probs = x - np.log(np.exp(x).sum(-1, keepdims=True))
    return -np.take_along_axis(log_probs, labels[:, None], axis=-1).mean()


def cross_entropy_fwd_bwd(logits, labels):
    return xlapy.value_and_grad(cross_entropy)(logits, labels)


def adam(state, grads):
    params, means, squares, step = state
    step = step + 1
    means = tree_map(lambda m, g: 0.9 * m + 0.1 * g, means, grads)
    squares = tree_map(lambda v, g: 0.999 * v + 0.001 * g * g, squares, grads)
    rate, unbias = 1e-3 / (1 - 0.9**step), 1 / (1 - 0.999**step)
    params = tree_map(
        lambda p, m, v: p - rate * m / (np.sqrt(v * unbias) + 1e-8), params, means, squares
    )
    return (params, means, squares, step), ()


def gemm(a, b):
    return (a @ b).astype(a.dtype)


def gemm_bias_gelu(a, b, bias):
    return gelu(gemm(a, b) + bias)


def dequant_matmul(x, quantised, scales):
    groups = quantised.astype(x.dtype).reshape(-1, QUANT_GROUP, quantised.shape[1])
    return gemm(x, (groups * scales[:, None]).reshape(quantised.shape))


def attend(q, k, v, keep, bias=None):
    scores = np.einsum("bqhd,bkhd->bhqk", q, k).astype(F32) * q.shape[-1] ** -0.5
    probs = softmax(np.where(keep, scores if bias is None else scores + bias, MASKED))
    return np.einsum("bhqk,bkhd->bqhd", probs.astype(v.dtype), v)


def causal_attention(q, k, v):
    return attend(q, k, v, np.tri(q.shape[1], dtype=bool, like=q))


def padded_attention(q, k, v, keep, bias):
    return attend(q, k, v, keep[:, None, None], bias)


def add_one(x):
    return x + 1


def project_qkv(p, x):
    qkv = gemm(layernorm(x, p["ln1_g"], p["ln1_b"]), p["qkv_w"]) + p["qkv_b"]
    return [part.reshape(*x.shape[:2], -1, HEAD_DIM) for part in np.split(qkv, 3, axis=-1)]


def finish_block(p, x, attended):
    x = x + gemm(attended.reshape(x.shape), p["out_w"]) + p["out_b"]
    hidden = gemm_bias_gelu(layernorm(x, p["ln2_g"], p["ln2_b"]), p["up_w"], p["up_b"])
    return x + gemm(hidden, p["down_w"]) + p["down_b"]


def gpt2_decode(cache, params, token, position):
    x = (params["tokens"][token] + params["positions"][position])[None]
    for p, (keys, values) in zip(params["blocks"], cache, strict=True):
        q, k, v = project_qkv(p, x)
        keys[:, position[0]], values[:, position[0]] = k[:, 0], v[:, 0]
        keep = np.arange(keys.shape[1], dtype=position.dtype, like=x) <= position
        x = finish_block(p, x, attend(q, keys, values, keep))
    return cache, gemm(layernorm(x[0], params["ln_g"], params["ln_b"]), params["tokens"].T)


def sgd_step(loss, params):
    value, grads = xlapy.value_and_grad(loss)(params)
    return tree_map(lambda p, g: p - LEARNING_RATE * g, params, grads), value


def gpt2_block_train(params, x, target):
    def loss(params):
        p = {name: value.astype(x.dtype) for name, value in params.items()}
        y = finish_block(p, x, causal_attention(*project_qkv(p, x)))
        return np.square(y.astype(F32) - target.astype(F32)).mean()

    return sgd_step(loss, params)


def mlp_train(layers, x, labels):
    def loss(layers):
        hidden = x
        for w, b in layers[:-1]:
            hidden = relu(hidden @ w + b)
        w, b = layers[-1]
        return cross_entropy(hidden @ w + b, labels)

    return sgd_step(loss, layers)


def lstm_scan(xs, h, c, w_x, w_h, bias):
    def step(carry, x):
        h, c = carry
        i, f, g, o = np.split(x @ w_x + h @ w_h + bias, 4, axis=-1)
        c = expit(f) * c + expit(i) * np.tanh(g)
        h = expit(o) * np.tanh(c)
        return (h, c), h

    return xlapy.scan(step, (h, c), xs)[1]


def heat_loop(u):
    def step(u, _):
        around = np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1)
        return u + 0.1 * (around - 4 * u), None

    return xlapy.scan(step, u, length=HEAT_STEPS)[0]


def nbody_step(position, velocity, mass):
    offset = position[None] - position[:, None]
    inverse = ((offset * offset).sum(-1) + 0.01) ** -0.5
    pull = mass * inverse * inverse * inverse
    velocity = velocity + 0.01 * (offset * pull[..., None]).sum(1)
    return position + 0.01 * velocity, velocity


TWINS = {w.fn: globals()[w.fn.__name__] for w in workloads.WORKLOADS.values()}
