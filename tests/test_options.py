"""Every front end derives its options from one definition."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from renalkit import InputError
from renalkit.cli.arguments import build_parser
from renalkit.options.case import OPTION_FIELDS, Options
from renalkit.options.groups import Patient, ReadOptions
from renalkit.server.monai_label.params import parse_case_options


@pytest.mark.parametrize("name", OPTION_FIELDS)
def test_command_accepts_option(name):
    arguments = build_parser().parse_args(["measure", "a", "b", "--out", "c", f"--{name.replace('_', '-')}", "value"])
    assert getattr(arguments, name) in ("value", ["value"])


def test_parser_is_reusable():
    parser = build_parser()
    assert [parser.parse_args(["info", "a", "--series", number]).series for number in "12"] == ["1", "2"]


def test_default_options_do_not_import_pydantic():
    script = "import sys, renalkit.cli.arguments as cli; cli.build_parser(); print('pydantic' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_server_accepts_gfr_options_and_ignores_paths():
    options = parse_case_options({"trust_aorta": "yes", "TR_s": 0.004, "height_m": "", "aorta": "/a", "earlier": "/b"})
    assert options == Options().merge(trust_aorta=True, tr_s=0.004)


@given(st.integers(20, 260), st.sampled_from(".,"), st.sampled_from(["", " "]))
def test_height_accepts_either_decimal_mark(height_cm, mark, padding):
    text = f"{padding}{height_cm // 100}{mark}{height_cm % 100:02d}{padding}"
    assert Patient(height_m=text).height_m == pytest.approx(height_cm / 100)


def test_numpy_scalars_become_python_values():
    options = Options().merge(age_years=np.float32(4), typical=np.True_, frame=np.int64(2), series=3)
    assert (options.patient, options.read) == (Patient(4.0, typical=True), ReadOptions(series="3", frame=2))
    assert type(options.patient.age_years) is float


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("tr_s", 3.6, "tr_s is 3.6; it must be a number from 0.0005 to 0.1. It is the repetition time in seconds"),
        ("age_years", True, "age_years is True; it must be a number from 0 to 120"),
        ("age_years", float("nan"), "age_years is nan"),
        ("age_years", [40], "it must be a number"),
        ("frame", 1.5, "frame is 1.5; it must be a whole number from 1"),
        ("typical", "perhaps", "yes or no"),
        ("patlak_start_s", 200, "at most patlak_end_s"),
        ("also", "stl", "seg.nrrd or"),
        ("heigth_m", 1.8, "Did you mean height_m"),
    ],
)
def test_merge_rejects_invalid_value(name, value, message):
    with pytest.raises(InputError) as caught:
        Options().merge(**{name: value})
    assert message in str(caught.value)
