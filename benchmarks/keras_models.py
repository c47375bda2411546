"""The workloads written in Keras, starting from the torch modules' own weights."""

from typing import Any

import keras
import numpy as np
from keras import layers, ops
from torch import Tensor, nn


def _counterpart(layer: Any) -> tuple[Any, list[Tensor | None]]:
    if isinstance(layer, nn.Linear):
        return layers.Dense(layer.out_features), [layer.weight.T, layer.bias]
    if isinstance(layer, nn.Conv2d):
        has_bias = layer.bias is not None
        made = layers.Conv2D(layer.out_channels, layer.kernel_size, layer.stride, use_bias=has_bias)
        return made, [layer.weight.permute(2, 3, 1, 0), layer.bias]
    if isinstance(layer, nn.BatchNorm2d):
        return layers.BatchNormalization(momentum=0.9, epsilon=layer.eps), []
    if isinstance(layer, nn.LayerNorm):
        return layers.LayerNormalization(epsilon=layer.eps), []
    if isinstance(layer, nn.Embedding):
        return layers.Embedding(*layer.weight.shape), [layer.weight]
    if isinstance(layer, nn.MaxPool2d):
        return layers.MaxPooling2D(layer.kernel_size, layer.stride), []
    if isinstance(layer, nn.Dropout):
        return layers.Dropout(layer.p), []
    return {nn.ReLU: layers.ReLU, nn.Flatten: layers.Flatten}[type(layer)](), []


def _apply(x: Any, *torch_layers: Any) -> Any:
    for layer in torch_layers:
        if isinstance(layer, (nn.Conv2d, nn.MaxPool2d)) and np.any(layer.padding):
            x = layers.ZeroPadding2D(layer.padding)(x)  # pooling follows a ReLU, so zeros do
        if isinstance(layer, nn.Flatten):
            x = layers.Permute((3, 1, 2))(x)
        made, weights = _counterpart(layer)
        x = made(x)
        if weights:
            made.set_weights([each.detach().numpy() for each in weights if each is not None])
    return x


def _resnet(x: Any, net: Any) -> Any:
    x = _apply(x, net.conv1, net.bn1, net.relu, net.maxpool)
    for block in (*net.layer1, *net.layer2, *net.layer3, *net.layer4):
        branch = _apply(x, block.conv1, block.bn1, block.relu, block.conv2, block.bn2)
        x = ops.relu(branch + _apply(x, *(block.downsample or ())))
    return _apply(layers.GlobalAveragePooling2D()(x), net.fc)


def _attend(x: Any, attention: Any) -> Any:
    length, heads = x.shape[1], attention.num_attention_heads
    query, key, value = (
        ops.transpose(layers.Reshape((length, heads, -1))(_apply(x, each)), (0, 2, 1, 3))
        for each in (attention.query, attention.key, attention.value)
    )
    scores = (
        ops.matmul(query, ops.transpose(key, (0, 1, 3, 2))) * attention.attention_head_size**-0.5
    )
    mixed = ops.matmul(_apply(ops.softmax(scores), attention.dropout), value)
    return layers.Reshape((length, -1))(ops.transpose(mixed, (0, 2, 1, 3)))


def _bert(ids: Any, net: Any) -> Any:
    embeddings = net.bert.embeddings
    zeros = ops.zeros_like(ids)
    x = (
        _apply(ids, embeddings.word_embeddings)
        + _apply(zeros + np.arange(ids.shape[1], dtype="int32"), embeddings.position_embeddings)
        + _apply(zeros, embeddings.token_type_embeddings)
    )
    x = _apply(x, embeddings.LayerNorm, embeddings.dropout)
    for layer in net.bert.encoder.layer:
        first, second = layer.attention.output, layer.output
        x = x + _apply(_attend(x, layer.attention.self), first.dense, first.dropout)
        x = _apply(x, first.LayerNorm)
        hidden = ops.gelu(_apply(x, layer.intermediate.dense), approximate=False)
        x = _apply(x + _apply(hidden, second.dense, second.dropout), second.LayerNorm)
    return _apply(ops.tanh(_apply(x[:, 0], net.bert.pooler.dense)), net.dropout, net.classifier)


def convert(module: nn.Module, x: Tensor) -> tuple[Any, np.ndarray]:
    """The Keras model, and `x` as it takes it."""
    array = x.numpy() if x.is_floating_point() else x.int().numpy()
    array = np.ascontiguousarray(array.transpose(0, 2, 3, 1)) if array.ndim == 4 else array
    inputs = keras.Input(array.shape[1:], dtype=str(array.dtype))
    if isinstance(module, nn.Sequential):
        return keras.Model(inputs, _apply(inputs, *module)), array
    build = _bert if hasattr(module, "bert") else _resnet
    return keras.Model(inputs, build(inputs, module)), array
