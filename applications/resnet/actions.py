"""`ipukeras resnet evaluate`, `predict` and `export`."""

from argparse import Namespace

from ipukeras.applications.common import flags, runs
from ipukeras.applications.image import actions
from ipukeras.applications.resnet.model import ResNet


def depth_of(args: Namespace) -> int | None:
    return int(args.model.removeprefix("resnet")) if args.model else None


def print_test_accuracy(scores: flags.Results) -> None:
    runs.say(f"Accuracy on test set: {scores['accuracy'] * 100:.2f}%")


def _trained(args: Namespace) -> ResNet:
    return ResNet(depth_of(args), weights=actions.weights_of(args), image_size=args.image_size)


def evaluate(args: Namespace) -> flags.Results:
    scores = actions.evaluate(_trained(args), args)
    print_test_accuracy(scores)
    return scores


def predict(args: Namespace) -> flags.Results:
    return actions.predict(_trained(args), args)


def export(args: Namespace) -> flags.Results:
    return actions.export(_trained(args), args)
