"""Memoisation of two pure functions that many tests call with the same scans.

Each key is a digest of every input, so a test that changes a weight or a voxel computes a new result.
"""

import hashlib
import threading
from weakref import WeakKeyDictionary

import numpy as np
from cachetools import LRUCache, cached

from renalkit.measure import signal_extraction
from renalkit.model_io.onnx_network import Network

MAX_RESULT_COUNT = 100  # A network's output is about 3.5 MB.


def memoise_networks_and_motion(monkeypatch):
    monkeypatch.setattr(Network, "__call__", _memoise(Network.__call__, _get_network_key))
    estimate_motion = _memoise(signal_extraction.estimate_kidney_motion, _get_motion_key)
    monkeypatch.setattr(signal_extraction, "estimate_kidney_motion", estimate_motion)


def _memoise(function, get_key):
    cached_function = cached(LRUCache(MAX_RESULT_COUNT), get_key, threading.Lock())(function)
    return lambda *arguments: cached_function(*arguments).copy()


def _get_network_key(network, channels):
    return _compute_network_digest(network), _compute_digest(channels)


def _get_motion_key(region, kidney):
    return _compute_digest(region.voxels, region.affine, kidney)


@cached(WeakKeyDictionary(), lambda network: network, threading.Lock())
def _compute_network_digest(network):
    return _compute_digest(np.frombuffer(network.graph, np.uint8), *network.weights.values())


def _compute_digest(*arrays):
    digest = hashlib.sha1(repr([(array.shape, array.dtype) for array in arrays]).encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array))
    return digest.digest()
