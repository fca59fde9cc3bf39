"""The method in NumPy float64, written directly from its definition."""

import numpy as np


def array(tensor):
    return tensor.detach().cpu().double().numpy()


def orthonormal(rng, count, size):
    return np.linalg.qr(rng.standard_normal((size, count)))[0].T


def rounded(values):
    """The float64 values that float32 kernels receive."""
    return np.asarray(values, np.float32).astype(np.float64)


def orthonormality_error(basis):
    return np.abs(basis @ basis.T - np.eye(len(basis))).max(initial=0)


def share_inside(basis, vector):
    return np.linalg.norm(basis @ vector) / np.linalg.norm(vector)


class StreamingSvd:
    """Tracks `capacity` directions, of which the first `limit` are projected out."""

    def __init__(self, size, limit, capacity):
        self.limit, self.capacity = limit, capacity
        self.values, self.rows = np.zeros(0), np.zeros((0, size))

    def update(self, vector):
        stack = np.vstack([self.values[:, None] * self.rows, vector])
        _, values, rows = np.linalg.svd(stack, full_matrices=False)
        self.values, self.rows = values[: self.capacity], rows[: self.capacity]

    def project(self, vector):
        basis = self.rows[: self.limit]
        return vector - basis @ vector @ basis


class AdamW:
    """The updates of one tensor, by Algorithm 2 of Loshchilov and Hutter (2019)."""

    def __init__(self, lr, betas, eps, weight_decay):
        self.lr, self.betas, self.eps, self.weight_decay = lr, betas, eps, weight_decay
        self.mean = self.square = self.steps = 0

    def update(self, weights, gradient):
        first, second = self.betas
        self.steps += 1
        self.mean = first * self.mean + (1 - first) * gradient
        self.square = second * self.square + (1 - second) * gradient**2
        mean, square = self.mean / (1 - first**self.steps), self.square / (1 - second**self.steps)
        return self.lr * (mean / (np.sqrt(square) + self.eps) + self.weight_decay * weights)
