"""`fbn-bench`. Every published figure comes from one of its commands."""

import click

from fbn_benchmarks.board.cli import board
from fbn_benchmarks.decoding import decoding
from fbn_benchmarks.detection.cli import detection
from fbn_benchmarks.field.cli import field
from fbn_benchmarks.fscil.ablation import ablation
from fbn_benchmarks.fscil.cli import fscil
from fbn_benchmarks.fscil.prepare import prepare
from fbn_benchmarks.fscil.tradeoff import tradeoff
from fbn_benchmarks.imco.cli import imco
from fbn_benchmarks.int8 import int8
from fbn_benchmarks.latency.cli import latency
from fbn_benchmarks.mnist.cli import mnist
from fbn_benchmarks.pictures.cli import picture
from fbn_benchmarks.scale import scale
from fbn_benchmarks.unknown.cli import unknown
from fbn_runtime.console import Group


@click.group(cls=Group)
def main() -> None:
    """Measure fbn's speed and accuracy beside the alternatives."""


main.add_command(latency)
main.add_command(board)
main.add_command(prepare)
main.add_command(fscil)
main.add_command(unknown)
main.add_command(ablation)
main.add_command(tradeoff)
main.add_command(mnist)
main.add_command(picture)
main.add_command(imco)
main.add_command(detection)
main.add_command(field)
main.add_command(scale)
main.add_command(decoding)
main.add_command(int8)
