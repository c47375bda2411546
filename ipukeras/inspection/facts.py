"""What is known of a module in one kind of pass."""

from typing import NamedTuple

Key = str | int | None  # which of several outputs; None for the whole


def _outputs(keys: tuple[Key, ...]) -> str:
    return ", ".join("the output" if key is None else f"output {key!r}" for key in keys)


class ModuleFacts(NamedTuple):
    """The defaults are those of a plain module. It is a tuple, so that guards can compare it."""

    # The outputs show these, in the real pass where that can be watched.
    probabilities: tuple[Key, ...] = ()  # outputs that come from a sigmoid or a softmax
    matched_targets: tuple[Key, ...] = ()  # those whose loss needs the target in their shape
    whole: tuple[Key, ...] = ()  # those that have `logits`, and whose loss takes all their fields
    absent: tuple[Key, ...] = ()  # those that have a loss, but that this pass does not give
    one_hot_axis: int | None = None  # of targets that are not one-hot along the class axis
    has_open_axis: bool = False  # the classes may be on the last axis as well as on axis 1

    # A trial on a copy shows these, since they are needed before the pass.
    shifts_labels: bool = False  # its own loss scores each position against the next label
    reads_cache: bool = False  # it hands a decoder the keys and values of an earlier call
    learners: tuple[str, ...] = ()  # pretrained parts, given in eval mode, that get a gradient
    teachers: tuple[str, ...] = ()  # and those that get none
    untrained: tuple[str, ...] = ()  # weights beside the module that get a gradient

    def sentences(self) -> list[str]:
        """Returns a line for each fact that makes training differ from that of a plain module."""
        lines = {
            f"{_outputs(self.probabilities)} holds probabilities": self.probabilities,
            f"the loss of {_outputs(self.matched_targets)} gets its target in that shape, since "
            "it would otherwise fail or compare every row with every other": self.matched_targets,
            "each position is scored against the next label": self.shifts_labels,
            "the module reads its cache of keys and values, so that stays on": self.reads_cache,
            f"{', '.join(self.learners)} learns, so it is put in train mode": self.learners,
            f"{', '.join(self.teachers)} gets no gradient, so it stays in eval mode": self.teachers,
        }
        return [line for line, holds in lines.items() if holds]
