"""`fbn-bench`. Every published figure comes from one of its commands."""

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

FOR_SPEED = [latency, board, field, scale, decoding, int8]
FOR_ACCURACY = [prepare, fscil, unknown, ablation, tradeoff, mnist, picture, imco, detection]

main = Group(commands=FOR_SPEED + FOR_ACCURACY, help="Measure fbn's speed and accuracy beside the alternatives.")
