"""What Keras stored on TensorFlow goes on where Keras runs on JAX or torch. test_keras_frameworks.py runs this."""

import copy
import os

import pytest
from stored_trainers import KERAS

FRAMEWORK = os.environ.get("KERAS_BACKEND", "tensorflow")
pytestmark = [pytest.mark.backend(FRAMEWORK), pytest.mark.filterwarnings("error:Skipping variable loading")]

if FRAMEWORK != "tensorflow":

    @pytest.mark.parametrize("run", KERAS, ids=str)
    def test_a_file_goes_on_under_another_framework(run):
        copy.copy(run).check()
