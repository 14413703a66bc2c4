"""Samples a Function or a custom operator that is given a weight matrix, and may multiply by it."""

from functools import partial

import torch
from torch import Tensor

from bitproof.audit.capture import graph, host, internals, linear, matrices, sampling, suspects
from bitproof.audit.capture.laws import Law, Scene
from bitproof.audit.capture.laws.applying import Application, Following
from bitproof.audit.capture.laws.replay import Stage
from bitproof.audit.capture.operands import flat, source_of
from bitproof.audit.events.laws import Applied


class Operators(Law):
    def __init__(self, scene: Scene, stage: Stage) -> None:
        super().__init__(scene)
        self._stage = stage

    def applying(self, call: Application) -> Following | None:
        given = [t for t in call.tensors if t.ndim > 1 and t.numel() and t.is_floating_point()]
        weights = [(t, own) for t in given if (own := graph.parameter_behind(t)) is not None]
        if call.is_torchs or len(weights) != 1 or weights[0][0].ndim != 2:
            return None
        matrix, parameter = weights[0]
        x = next((t for t in given if t is not matrix and t.shape[-1] in matrix.shape), None)
        if x is None or (turn := self.scene.turn((call.name, id(parameter)))) is None:
            return None
        version = internals.version_of(x)

        def ended() -> None:
            if call.outputs and internals.version_of(x) == version:
                self._sample(call, x, matrix, parameter, turn)

        return Following(lambda _: None, ended)  # with an observer, its opacity is known

    def _sample(
        self, call: Application, x: Tensor, matrix: Tensor, parameter: Tensor, turn: int
    ) -> None:
        opacity, y = call.opacity, call.outputs[0]
        if opacity.communicates or (call.visit.is_linear and (opacity.casts or opacity.rounds)):
            return  # the check of its layer has those
        inputs, weight, result = map(sampling.plain, (x, matrix, y))
        if inputs is None or weight is None or result is None or x.shape[:-1] != y.shape[:-1]:
            return
        sides = [own for own in (weight, weight.t()) if own.shape == (y.shape[-1], x.shape[-1])]
        if not sides or not (owner := self._stage.owner(parameter)):
            return
        lines = partial(suspects.blind, turn=turn, device=x.device)
        rows, columns = lines(len(flat(inputs))), lines(len(sides[0]))
        others = [
            own
            for tensor in (*call.tensors, *call.outputs[1:])
            if tensor is not x and tensor is not matrix
            if (own := sampling.plain(tensor)) is not None and own.numel()
        ]
        numbers = [float(arg) for arg in call.args if type(arg) in (int, float)]
        means = [host.download(own.mean(dtype=torch.float32)) for own in others]
        biases = [host.download(own[columns]) for own in others if own.shape == y.shape[-1:]]
        event = Applied(
            call.visit.label if call.visit.is_linear else owner[1].removesuffix(".weight"),
            call.name,
            source_of(matrices.of_tensor(flat(inputs)), rows),
            tuple(source_of(matrices.of_tensor(side), columns) for side in sides),
            host.download(flat(result)[rows[:, None], columns]),
            tuple(biases),
            tuple(numbers),
            tuple(means),
            quantizes=opacity.casts,
            is_hidden=bool(opacity.hidden),
            in_layer=call.visit.is_linear,
            is_stock=linear.is_stock(owner[0]),
        )
        self.scene.emit(event)
