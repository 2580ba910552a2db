"""The op codecs' kernels against plain Python, on valid and on corrupted input."""

from pathlib import Path

from tests.support.bounds_checks import run_with_bounds_checks


def test_the_kernels_agree_with_their_models_within_bounds():
    run_with_bounds_checks(Path(__file__).with_name("op_properties.py"))
